"""Our attention kernel's masks and its ways with large scores, against float64."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from rocm_boost.ops import attention as module
from rocm_boost.ops import attention_steps as steps
from rocm_boost.ops.attention import attention
from rocm_boost.ops.tiles import AttentionTile, attention_tiles
from tests.rig.attention import reference, tensors

pytestmark = pytest.mark.slow

TILE = AttentionTile(64, 16, 4, 2)
DTYPES = [torch.bfloat16, torch.float16]
both_dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)
FILLS = ["False", "-inf", "lowest", "-10000"]


def as_mask(seen, fill, dtype):
    if fill == "False":
        return seen
    value = torch.finfo(dtype).min if fill == "lowest" else float(fill)
    return torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, value)


def keys_in(length, *spans, device):
    seen = torch.zeros(1, 1, 1, length, dtype=torch.bool, device=device)
    for start, stop in spans:
        seen[..., start:stop] = True
    return seen


def check(q, k, v, mask, *, causal=False, tile=TILE):
    """The error against float64 is at most twice that of torch's fused attention."""
    out = attention(q, k, v, mask, causal=causal, tile=tile)
    whole = (*q.shape[:3], k.size(2))
    bias = q.new_zeros(()) if mask is None else mask
    bias = (as_mask(bias, "-inf", q.dtype) if bias.dtype == torch.bool else bias).expand(whole)
    if causal:
        bias = bias.masked_fill(torch.ones_like(bias, dtype=torch.bool).triu(1), -math.inf)
    k, v = (t.repeat_interleave(q.size(1) // k.size(1), 1) for t in (k, v))
    exact = reference(q, k, v, bias)
    # On the CPU, since a GPU's kernels differ over rows that hold only the lowest number.
    fused = F.scaled_dot_product_attention(*(t.cpu().contiguous() for t in (q, k, v, bias)))
    assert (out.shape, out.dtype) == (q.shape, q.dtype)
    assert (out - exact).norm() <= 2 * (fused - exact.cpu()).norm()
    return out


@both_dtypes
@pytest.mark.parametrize("fill", FILLS)
def test_key_padding_anywhere(device, dtype, fill):
    """Each entry of the batch has its own."""
    patterns = [
        [(0, 100)],
        [(0, 65)],
        [(35, 100)],
        [(0, 5), (37, 100)],
        [(2, 20), (22, 23), (30, 90), (93, 95)],
        [(0, 20), (80, 100)],
        [(99, 100)],
        [],
    ]
    seen = torch.cat([keys_in(100, *spans, device=device) for spans in patterns])
    inputs = tensors(32, queries=9, keys=100, heads=1, batch=8, dtype=dtype, device=device)
    check(*inputs, as_mask(seen, fill, dtype))


@pytest.mark.parametrize("fill", FILLS)
def test_padding_is_skipped_even_beyond_one_chunk_of_the_search(device, fill):
    """A value that was multiplied, even by 0, would spread its NaN."""
    seen = keys_in(2300, (1000, 1010), (1030, 1100), device=device)
    q, k, v = tensors(16, queries=3, keys=2300, heads=1, batch=1, device=device)
    expected = check(q, k, v, mask := as_mask(seen, fill, q.dtype))
    assert torch.equal(attention(q, k, v.where(seen.mT, math.nan), mask, tile=TILE), expected)


@both_dtypes
@pytest.mark.parametrize(("key", "score"), [(2, 12000), (22, 12000), (95, 12000), (50, -12000)])
def test_scores_can_outweigh_a_finite_mask(device, dtype, key, score):
    spans = [(10, 20), (30, 90)] if score > 0 else [(50, 51)]
    q, k, v = tensors(16, queries=3, keys=100, heads=1, batch=1, dtype=dtype, device=device)
    q[..., 0], k[..., 0], k[..., key, 0] = 4, 0, score
    mask = as_mask(keys_in(100, *spans, device=device), "-10000", dtype)
    torch.testing.assert_close(
        attention(q, k, v, mask, tile=TILE).double(), reference(q, k, v, mask), atol=0.01, rtol=0.01
    )


@both_dtypes
@pytest.mark.parametrize("fill", FILLS[:3])
@pytest.mark.parametrize("rows", [1, 70], ids=["of keys", "of scores"])
def test_a_row_with_no_key_gives_what_torchs_math_does(device, dtype, fill, rows):
    inputs = tensors(32, queries=70, keys=40, heads=1, dtype=dtype, device=device)
    seen = torch.ones(2, 1, rows, 40, dtype=torch.bool, device=device)
    seen[1, :, -1] = False
    out = check(*inputs, mask := as_mask(seen, fill, dtype))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        stock = F.scaled_dot_product_attention(*inputs, mask)
    torch.testing.assert_close(out[1, :, -1], stock[1, :, -1], atol=0.005, rtol=0.01)
    assert out[1, :, -1].any() == (fill == "lowest")


LAYOUTS = {
    "dense": lambda t: t,
    "reversed": lambda t: (
        t.permute(*range(t.ndim)[::-1]).contiguous().permute(*range(t.ndim)[::-1])
    ),
    "aligned": lambda t: F.pad(t, (0, -t.size(-1) % 8))[..., : t.size(-1)],
    "offset": lambda t: F.pad(t, (1, 2))[..., 1:-2],
    "expanded": lambda t: t[:1].expand_as(t),
}


@settings(max_examples=25)
@given(
    tokens=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    shared=st.tuples(*[st.booleans()] * 3, st.sampled_from([False, False, False, True])),
    ndim=st.sampled_from([4, 4, 3, 2, 1]),
    layout=st.sampled_from(list(LAYOUTS)),
    kind=st.sampled_from(["boolean", "16 bits", "float32"]),
    causal=st.sampled_from([False, False, True]),
    dtype=st.sampled_from(DTYPES),
)
def test_any_broadcast_shape_and_layout(device, tokens, shared, ndim, layout, kind, causal, dtype):
    torch.manual_seed(0)
    sizes = {"queries": tokens[0], "keys": tokens[1], "heads": 2, "kv_heads": 1}
    inputs = tensors(32, **sizes, dtype=dtype, device=device)
    shape = [1 if one else size for one, size in zip(shared, (2, 2, *tokens), strict=True)]
    mask = torch.rand(shape[-ndim:]) < 0.7
    if kind != "boolean":
        mask = torch.randn(mask.shape).masked_fill(~mask, -math.inf)
        mask = mask if kind == "float32" else mask.to(dtype)
    check(*inputs, LAYOUTS[layout](mask.to(device)), causal=causal)


@pytest.mark.parametrize("axis", [0, 1, 2, 3], ids=["batch", "head", "row", "key"])
def test_offsets_past_31_bits(device, axis):
    shape, strides = (3, 3, 20, 20), [2048, 640, 24, 1]
    strides[axis] = 2**31 // (shape[axis] - 1) // 8 * 8 + 2**16
    memory = torch.empty(2**31 + 2**22, dtype=torch.bool, device=device)
    mask = memory.as_strided(shape, strides).copy_(torch.rand(shape) < 0.5)
    check(*tensors(16, heads=3, batch=3, device=device), mask)


@pytest.mark.parametrize("gain", [6, 30, 300])
@pytest.mark.parametrize("kind", ["none", "causal", "keys", "added to keys", "scores"])
def test_large_scores(device, gain, kind):
    q, k, v = tensors(80, queries=40, keys=300, heads=1, batch=1, device=device)
    seen = keys_in(300, (3, 295), device=device)
    masks = {"keys": seen, "added to keys": as_mask(seen, "lowest", q.dtype)}
    masks["scores"] = torch.randn(40, 300, generator=torch.Generator().manual_seed(0)).to(q)
    check(q * gain, k * gain, v, masks.get(kind), causal=kind == "causal")


@pytest.mark.parametrize(
    ("gain", "outlier", "starts_again"),
    [(1, None, False), (6, None, False), (20, None, False), (1, 0, False), (1, 700, True)],
)
def test_only_a_late_outlier_makes_a_block_start_again(device, gain, outlier, starts_again):
    if device != "cpu":
        pytest.skip("only the interpreter can be watched")
    q, k, v = tensors(80, queries=128, keys=1600, heads=1, batch=1)
    if outlier is not None:
        k[:, :, outlier] *= 100
    with mock.patch.object(steps, "add_edges", wraps=steps.add_edges) as second_attempt:
        check(q * gain, k * gain, v, None, tile=AttentionTile(128, 32, 4, 1))
    assert second_attempt.called == starts_again


def test_tiny_values_survive_large_scores(device):
    q, k, v = tensors(16, queries=8, keys=400, heads=1, batch=1, device=device)
    q[..., 0], k[..., 0] = 20, 20
    check(q, k, v * 1e-20, None)


def test_a_rescaled_sum_of_many_weights_has_no_bias(device):
    """Every score is large, and they lie close together."""
    q, k, v = tensors(16, queries=64, keys=300, heads=1, batch=1, device=device)
    q[..., 0], k[..., 0] = 40, 40
    out = attention(q, k, torch.full_like(v, 1.9921875), tile=TILE)
    assert (out == 1.9921875).float().mean() > 0.95


def test_compiles_into_one_graph_for_every_length(device):
    def model(q, k, v, mask):
        return attention(q, k, v, mask, tile=TILE) + 1

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for length, stance in ((20, "default"), (37, "fail_on_recompile")):
        inputs = tensors(32, queries=length, batch=1, device=device)
        mask = keys_in(length, (2, 15), device=device)
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(*inputs, mask), check(*inputs, mask) + 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda mask: mask.tolist(), "must be a tensor"),
        (lambda mask: mask.long(), "not torch.int64"),
        (lambda mask: mask.half(), "not torch.float16"),
        (lambda mask: mask.to("meta"), "mask is on meta"),
        (lambda mask: mask.requires_grad_(), "mask needs gradients"),
        (lambda mask: mask[:, 1:], "does not broadcast"),
        (lambda mask: mask.expand(3, -1, -1), "does not broadcast"),
        (lambda mask: mask[None, None, None], "does not broadcast"),
    ],
)
def test_bad_masks(device, change, message):
    with pytest.raises(ValueError, match=message):
        attention(*tensors(16, device=device), change(torch.zeros(20, 20, device=device)))


@pytest.mark.gpu
@both_dtypes
@pytest.mark.parametrize("dim", [64, 80, 128, 256])
@pytest.mark.parametrize("fill", ["False", "lowest"])
def test_every_tile_for_this_gpu(dim, dtype, fill):
    q, k, v = tensors(dim, queries=333, keys=1208, batch=1, dtype=dtype, device="cuda")
    q[:, :, 128:256] *= 60  # These blocks rescale their sums, and the next ones start again.
    q[:, :, 256:] *= 6000
    seen = keys_in(1208, (1, 20), (70, 1200), device="cuda")
    for mask in (seen, seen & seen.mT[:, :, :333]):
        options = {"fp16": dtype == torch.float16, "row_mask": mask is not seen}
        for tile in attention_tiles(module.kernel_target(0), dim, **options):
            check(q, k, v, as_mask(mask, fill, dtype), tile=tile)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 300], ids=["of keys", "of scores"])
@pytest.mark.parametrize("fill", ["False", "lowest"])
def test_graph_replay_follows_a_new_mask(rows, fill):
    """A capture also fails if anything waits for the GPU."""
    inputs = tensors(64, queries=300, device="cuda")
    mask, later = (
        as_mask(keys_in(300, span, device="cuda").repeat(1, 1, rows, 1), fill, torch.bfloat16)
        for span in ((0, 100), (50, 280))
    )
    attention(*inputs, mask)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        recorded = attention(*inputs, mask)
    mask.copy_(later)
    graph.replay()
    assert torch.equal(recorded, check(*inputs, later, tile=None))
