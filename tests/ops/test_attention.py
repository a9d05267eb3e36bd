"""Our attention kernel against float64: interpreted on a CPU, compiled where there is a GPU."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from rocm_boost.hardware.devices import kernel_target
from rocm_boost.ops import attention as module
from rocm_boost.ops.attention import attention, packed_attention
from rocm_boost.ops.tiles import AttentionTile, attention_tiles

pytestmark = pytest.mark.slow

SMALL = AttentionTile(16, 16, 1, 1)
TALL = AttentionTile(64, 16, 1, 1)
both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module", autouse=True)
def as_on_rdna(device):
    """On a CPU, interpret the code that RDNA cards compile, paired loads included."""
    with pytest.MonkeyPatch.context() as patch:
        if device == "cpu":
            patch.setattr(module, "kernel_target", lambda _: "RDNA 3.5")
        yield


def randoms(device, *shape, dtype=torch.bfloat16):
    return [torch.randn(shape).to(device, dtype) for _ in range(3)]


def ints(device, *values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def as_dense(packed):
    return packed.transpose(0, 1)[None]


def assert_accurate(out, q, k, v, *, causal=False, window=(None, None), scale=None):
    """The error against float64 is at most twice that of torch's fused attention."""
    dim = q.shape[-1]
    scale = dim**-0.5 if scale is None else scale
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    lead = (torch.arange(k.shape[2]) - torch.arange(q.shape[2])[:, None]).to(q.device)
    left, right = (math.inf if side is None else side for side in window)
    visible = (lead >= -left) & (lead <= (0 if causal else right))
    blind = ~visible.any(1, keepdim=True)
    scores = (q.double() @ k.double().mT * scale).masked_fill(~visible, -math.inf)
    exact = scores.softmax(-1).masked_fill(blind, 0) @ v.double()

    if scale <= 0:  # Not every fused kernel takes such a scale.
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    padded = [F.pad(t, (0, -dim % 8)).contiguous() for t in (q, k, v)]  # Keeps torch fused.
    mask = None if visible.all() else visible
    fused = F.scaled_dot_product_attention(*padded, mask, scale=scale)[..., :dim]
    assert (out.shape, out.dtype) == (q.shape, q.dtype)
    assert (out - exact).norm() <= 2 * (fused.masked_fill(blind, 0) - exact).norm()


def check(q, k, v, *, tile=None, **options):
    out = attention(q, k, v, tile=tile, **options)
    assert_accurate(out, q, k, v, **options)
    return out


@both_dtypes
@pytest.mark.parametrize("causal", [False, True])
def test_lengths_around_a_tile(device, dtype, causal):
    tile = AttentionTile(64, 32, 4, 2)
    for length in (1, 31, 32, 33, 63, 64, 65):
        check(*randoms(device, 1, 1, length, 64, dtype=dtype), causal=causal, tile=tile)


@pytest.mark.parametrize("dim", [16, 17, 20, 40, 72, 80, 96, 100, 128, 136, 160, 192, 255, 256])
def test_head_dims(device, dim):
    check(randoms(device, 1, 2, 20, dim)[0], *randoms(device, 1, 2, 70, dim)[:2])


LAYOUTS = {
    "heads first": lambda t: t,
    "tokens first": lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
    "batch last": lambda t: t.permute(2, 1, 0, 3).contiguous().permute(2, 1, 0, 3),
    "transposed": lambda t: t.mT.contiguous().mT,
    "in NaN, misaligned": lambda t: F.pad(t, (1, 2, 1, 1), value=math.nan)[:, :, 1:-1, 1:-2],
    "in NaN, aligned": lambda t: F.pad(t, (8, 8, 1, 1), value=math.nan)[:, :, 1:-1, 8:-8],
    "broadcast": lambda t: t[:1].expand_as(t),
}
sides = st.none() | st.integers(0, 40)
lengths = st.integers(1, 70)


@settings(max_examples=20)
@given(
    batch=st.integers(1, 2),
    heads=st.sampled_from([(2, 2), (2, 1), (4, 2)]),
    tokens=st.tuples(lengths, lengths),
    dim=st.sampled_from([32, 72]),
    layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 3),
    causal=st.booleans(),
    window=st.tuples(sides, sides),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
)
def test_any_shape_layout_and_mask(
    device, batch, heads, tokens, dim, layouts, causal, window, dtype
):
    torch.manual_seed(0)
    q = randoms(device, batch, heads[0], tokens[0], dim, dtype=dtype)[0]
    _, k, v = randoms(device, batch, heads[1], tokens[1], dim, dtype=dtype)
    q, k, v = (LAYOUTS[name](t) for name, t in zip(layouts, (q, k, v), strict=True))
    out = check(q, k, v, causal=causal, window=window, tile=AttentionTile(64, 32, 4, 2))
    assert out.stride() == torch.empty_like(q).stride()


@pytest.mark.parametrize("window", [(0, 0), (1, 47), (40, 0), (31, 16), (None, 15), (16, None)])
def test_windows(device, window):
    q = randoms(device, 1, 1, 75, 16)[0]
    check(q, *randoms(device, 1, 1, 55, 16)[:2], window=window, tile=SMALL)


@pytest.mark.parametrize("scale", [0.03, 2.0, 0.0, -0.3])
def test_scales(device, scale):
    check(*randoms(device, 1, 1, 40, 32), scale=scale, tile=TALL)


@both_dtypes
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("size", [3.0, 700.0, 133120.0])
def test_large_equal_scores_give_the_mean(device, dtype, sign, size):
    v = randoms(device, 1, 1, 25, 72, dtype=dtype)[0]
    q = torch.full_like(v, min(size, torch.finfo(dtype).max))
    mean = v.double().mean(2, keepdim=True).expand_as(v).to(dtype)
    torch.testing.assert_close(attention(q, sign * q, v, tile=TALL), mean, atol=1e-6, rtol=0.004)


@both_dtypes
@pytest.mark.parametrize("gain", [3, 8, 100])
@pytest.mark.parametrize("window", [(None, None), (50, 3)])
def test_peaked_scores(device, dtype, gain, window):
    q, k, v = randoms(device, 1, 1, 70, 64, dtype=dtype)
    check(q * gain, k * gain, v, window=window, tile=AttentionTile(32, 32, 1, 1))


@pytest.mark.parametrize(("lead", "size"), [(40, 1), (85, 1), (200, 1), (40, 1e30)])
def test_a_key_far_above_the_edge_tile_overflows_nothing(device, lead, size):
    q, k, v = randoms(device, 1, 1, 40, 16)
    q[..., 0], k[..., 0], k[..., 23, 0] = 1, 0, lead * 4
    v *= size
    assert torch.equal(attention(q, k, v, tile=TALL), v[:, :, 23:24].expand_as(v))


def test_empty_inputs(device):
    q, k, v = randoms(device, 2, 2, 5, 16)
    assert attention(q[:0], k[:0], v[:0]).shape == (0, 2, 5, 16)
    assert attention(q[:, :, :0], k, v).shape == (2, 2, 0, 16)
    assert torch.equal(attention(q, k[:, :, :0], v[:, :, :0]), torch.zeros_like(q))
    assert not packed_attention(q[0], k[0], v[0], ints(device, 0), ints(device), 9).any()


@settings(max_examples=12)
@given(
    sequences=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 50)), min_size=2, max_size=4),
    causal=st.booleans(),
    window=st.tuples(sides, sides),
    index_type=st.sampled_from([torch.int32, torch.int64]),
)
def test_packed_sequences_keep_to_themselves(device, sequences, causal, window, index_type):
    """The gaps and the second sequence hold NaN, and the gaps of `out` must survive."""
    torch.manual_seed(0)
    ends = list(itertools.accumulate(map(sum, sequences)))
    spans = [slice(end - length, end) for end, (_, length) in zip(ends, sequences, strict=True)]
    qkv = torch.full((ends[-1] + 2, 3, 2, 72), math.nan, dtype=torch.bfloat16, device=device)
    healthy = spans[:1] + spans[2:]
    for span in healthy:
        qkv[span].normal_()
    q, k, v = qkv.unbind(1)
    out = torch.full(q.shape, 7, dtype=q.dtype, device=device)
    starts = ints(device, *(span.start for span in spans), ends[-1], dtype=index_type)
    counts = ints(device, *(length for _, length in sequences), dtype=index_type)
    options = {"causal": causal, "window": window}

    assert packed_attention(q, k, v, starts, counts, 60, out=out, **options) is out
    for span in healthy:
        if span.stop > span.start:
            assert_accurate(*(as_dense(t[span]) for t in (out, q, k, v)), **options)
    assert out[spans[1]].isnan().all()
    for span in spans:
        out[span] = 7
    assert (out == 7).all()


def test_packed_keys_of_their_own_and_strided_arguments(device):
    q = randoms(device, 30, 4, 32)[0]
    _, k, v = randoms(device, 60, 2, 32)
    starts, counts, key_starts, key_counts = ints(device, (0, 9, 45, 0), (9, 18, 0, 45)).T
    out = torch.ones_like(q).mT.contiguous().mT
    packed_attention(
        q, k, v, starts, counts, 18, out=out, key_starts=key_starts, key_lengths=key_counts
    )
    assert not out[:9].any()
    assert_accurate(*map(as_dense, (out[9:27], q[9:27], k[:45], v[:45])))
    assert (out[27:] == 1).all()


def test_spans_beyond_the_tensors_are_cut(device):
    q, k, v = randoms(device, 60, 2, 32)
    out = torch.zeros_like(q)
    starts, counts = ints(device, 10, -5, 25, 0), ints(device, 30, 10, 5, -3)
    packed_attention(q[20:40], k[20:40], v[20:40], starts, counts, 30, out=out[20:40])
    assert_accurate(*(as_dense(t[30:40]) for t in (out, q, k, v)))
    assert not out[:30].any()
    assert not out[40:].any()


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "head", "row"])
def test_offsets_past_31_bits(device, axis):
    """On a CPU the memory between the elements is never touched, so it costs nothing."""
    shape = (3, 3, 40, 16)
    strides = [2048, 640, 16, 1]
    strides[axis] = 2**31 // (shape[axis] - 1) // 8 * 8 + 2**16
    memory = torch.empty(2**31 + 2**22, dtype=torch.bfloat16, device=device)
    q, k, v, out = (memory.as_strided(shape, strides, 8192 * i) for i in range(4))
    for tensor in (q, k, v):
        tensor.copy_(torch.randn(shape))
    tile = AttentionTile(64, 64, 4, 2) if axis == 2 else None
    expected = check(q, k, v, tile=tile)

    starts, counts = ints(device, 0), ints(device, 40)
    packed = [t[2].transpose(0, 1) for t in (q, k, v, out)]
    packed_attention(*packed[:3], starts, counts, 40, out=packed[3], tile=tile)
    assert torch.equal(out[2], expected[2])


def test_compiles_into_one_graph_for_every_length(device):
    def model(q, k, v, starts, counts):
        dense = attention(*map(as_dense, (q, k, v)), causal=True, tile=TALL)
        return dense + 1, packed_attention(q, k, v, starts, counts, q.shape[0], window=(5, 2)) + 1

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for length, stance in ((20, "default"), (37, "fail_on_recompile")):
        args = (*randoms(device, length, 3, 32), ints(device, 0, 7), ints(device, 7, length - 9))
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(*args), model(*args), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q: dict.fromkeys(("query", "key", "value"), q.float()), "float16 or bfloat16"),
        (lambda q: dict.fromkeys(("query", "key", "value"), q.to("meta")), "use a GPU"),
        (lambda q: dict.fromkeys(("query", "key", "value"), q[..., :8]), "from 16 to 256"),
        (lambda q: {"key": q.half()}, "key is torch.float16"),
        (lambda q: {"value": q.to("meta")}, "on meta"),
        (lambda q: {"value": q.clone().requires_grad_()}, "value needs gradients"),
        (lambda q: {"query": q[0]}, r"\[tokens, heads, head_dim\]"),
        (lambda q: {"value": q[1:]}, "one shape"),
        (lambda q: {"query": q[:, :3]}, "multiple"),
        (lambda q: {"out": q[1:]}, "out has shape"),
        (lambda q: {"starts": [0]}, "starts must be a 1-D"),
        (lambda q: {"lengths": q[0, 0, :1]}, "lengths must be a 1-D"),
        (lambda q: {"lengths": ints(q.device, 1, 1)}, "as many entries"),
        (lambda q: {"key_starts": ints(q.device, 0)}, "together"),
        (lambda q: dict.fromkeys(("key_starts", "key_lengths"), ints(q.device)), "same number"),
        (lambda q: {"max_length": -1}, "max_length"),
        (lambda q: {"window": (-1, 4)}, "window"),
        (lambda q: {"window": 4}, "pair"),
        (lambda q: {"scale": math.nan}, "finite"),
        (lambda q: {"tile": AttentionTile(48, 32, 4, 1)}, "powers of two"),
    ],
)
def test_bad_input(device, change, message):
    q = randoms(device, 8, 4, 16)[0]
    good = {"query": q, "key": q, "value": q, "max_length": 8}
    good |= {"starts": ints(device, 0), "lengths": ints(device, 8)}
    with pytest.raises(ValueError, match=message):
        packed_attention(**good | change(q))


def test_batches_must_match(device):
    q, k, v = randoms(device, 2, 2, 5, 16)
    with pytest.raises(ValueError, match="batch of 2"):
        attention(q, k[:1], v[:1])


@pytest.mark.gpu
@both_dtypes
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dim", [32, 48, 64, 72, 80, 96, 128, 144, 160, 192, 256])
def test_every_tile_for_this_gpu(dim, causal, dtype):
    q, k, v = randoms("cuda", 333, 2, dim, dtype=dtype)
    q[128:256] *= 60  # These blocks rescale their sums, and the next ones start again.
    q[256:] *= 6000
    for tile in attention_tiles(kernel_target(0), dim, causal=causal):
        dense = attention(*map(as_dense, (q, k, v)), causal=causal, tile=tile)
        assert_accurate(dense, *map(as_dense, (q, k, v)), causal=causal)
    out = packed_attention(q, k, v, ints("cuda", 0, 333), ints("cuda", 333, 0), 333, causal=causal)
    assert_accurate(*map(as_dense, (out, q, k, v)), causal=causal)


@pytest.mark.gpu
def test_graph_replay_follows_new_data_and_lengths():
    q, k, v = randoms("cuda", 300, 2, 64)
    starts, counts = ints("cuda", 0, 100), ints("cuda", 100, 200)

    def model():
        return attention(*map(as_dense, (q, k, v))), packed_attention(q, k, v, starts, counts, 200)

    model()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        recorded = model()
    q.normal_()
    counts -= 33
    graph.replay()
    torch.testing.assert_close(recorded, model(), atol=0, rtol=0)


@pytest.mark.gpu
def test_new_lengths_compile_nothing(monkeypatch):
    def run(length):
        q, k, v = randoms("cuda", 2, 3, length, 72)
        attention(q, k, v)
        attention(*(LAYOUTS["tokens first"](t) for t in (q, k, v)))
        packed = randoms("cuda", length, 3, 72)
        packed_attention(*packed, ints("cuda", 0), ints("cuda", length), length)

    run(100)
    compiled = []
    monkeypatch.setattr("triton.knobs.runtime.jit_cache_hook", lambda **call: compiled.append(call))
    for length in (1, 2, 16, 17, 128, 1001):
        run(length)
    assert not compiled
    attention(*randoms("cuda", 1, 1, 5, 56))
    assert compiled


@pytest.mark.gpu
def test_runs_on_the_device_of_its_tensors():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check(*randoms("cuda:1", 1, 2, 70, 64))
    assert torch.cuda.current_device() == 0
