"""Our GEMM against float64: interpreted on a CPU, compiled where there is a GPU."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from rocm_boost.hardware.devices import kernel_target
from rocm_boost.ops.gemm import linear
from rocm_boost.ops.tiles import GemmTile, gemm_tiles

SMALL = GemmTile(16, 32, 16, 2, 1, 2)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def layer(device, m, n, k, dtype=torch.bfloat16):
    return [torch.randn(shape).to(device, dtype) for shape in ((m, k), (n, k), (n,))]


def assert_rounded(out, x, weight, bias=None):
    """Each result is the exact one, rounded once, give or take float32's own error."""
    exact = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
    assert out.dtype == x.dtype
    half_step = torch.finfo(x.dtype).eps / 2
    torch.testing.assert_close(out.double(), exact, rtol=half_step, atol=1e-6 * x.shape[-1])


LAYOUTS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.T.contiguous().T,
    "in NaN": lambda t: F.pad(t, (1, 2, 1, 1), value=math.nan)[1:-1, 1:-2],
}


@settings(max_examples=25)
@given(
    sizes=st.tuples(*[st.integers(1, 90) | st.sampled_from([16, 64])] * 3),
    layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 2),
    biased=st.booleans(),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
)
@pytest.mark.slow
def test_any_shape_and_layout(device, sizes, layouts, biased, dtype):
    torch.manual_seed(0)
    x, weight, bias = layer(device, *sizes, dtype)
    x, weight = LAYOUTS[layouts[0]](x), LAYOUTS[layouts[1]](weight)
    bias = bias.repeat_interleave(2)[::2] if biased else None
    assert_rounded(linear(x, weight, bias, tile=SMALL), x, weight, bias)


@pytest.mark.parametrize("leading", [(), (2, 3, 5), (0,), (4, 0)])
def test_leading_dimensions(device, leading):
    x, weight, bias = layer(device, math.prod(leading), 70, 40)
    x = x.view(*leading, 40)
    assert_rounded(linear(x, weight, bias), x, weight, bias)


@pytest.mark.parametrize(("n", "k"), [(0, 8), (8, 0)])
def test_empty_weights(device, n, k):
    operands = layer(device, 3, n, k)
    assert_rounded(linear(*operands), *operands)


def test_nan_stays_in_its_row(device):
    x, weight, _ = layer(device, 20, 8, 20)
    x[0, 19] = x[7, 0] = math.nan
    rows = linear(x, weight, tile=SMALL).isnan().sum(1)
    assert rows.tolist() == [8 * (row in (0, 7)) for row in range(20)]


@pytest.mark.parametrize(
    ("n", "strides"), [(3, (2**30, 1)), (257, (2**23, 1)), (3, (1, 2**26))], ids=str
)
def test_weight_offsets_past_31_bits(device, n, strides):
    """On a CPU the memory between the elements is never touched, so it costs nothing."""
    x, values, _ = layer(device, 5, n, 33)
    weight = torch.empty_strided(values.shape, strides, dtype=x.dtype, device=device).copy_(values)
    assert_rounded(linear(x, weight, tile=SMALL), x, values)


def test_compiles_into_one_graph_for_every_row_count(device):
    def model(x, weight, bias):
        return linear(x, weight, bias) + 1, linear(x, weight, tile=SMALL) + 1

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for m, stance in ((20, "default"), (37, "fail_on_recompile")):
        operands = layer(device, m, 24, 40)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(*operands), model(*operands), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w, b: linear(x.float(), w.float()), "float16 or bfloat16"),
        (lambda x, w, b: linear(x, w, b.half()), "bias is torch.float16"),
        (lambda x, w, b: linear(x, w.requires_grad_()), "weight needs gradients"),
        (lambda x, w, b: linear(x, w.T), r"weight \[N, K\]"),
        (lambda x, w, b: linear(x, w[0]), r"weight \[N, K\]"),
        (lambda x, w, b: linear(x, w, b[1:]), "bias must have shape"),
        (lambda x, w, b: linear(x, w, tile=SMALL._replace(block_k=8)), "from 16"),
        (lambda x, w, b: linear(x, w, tile=SMALL._replace(group_m=0)), "group_m"),
    ],
)
def test_bad_input(device, call, message):
    with pytest.raises(ValueError, match=message):
        call(*layer(device, 4, 6, 8))


def test_parameters_serve_without_gradients(device):
    x, weight, bias = layer(device, 4, 6, 8)
    with torch.no_grad():
        assert_rounded(linear(x, torch.nn.Parameter(weight), bias), x, weight, bias)


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(512, 1024), (300, 1000), (257, 131)])
def test_every_tile_for_this_gpu(n, k):
    operands = layer("cuda", 1300, n, k)
    for tile in gemm_tiles(kernel_target(0)):
        assert_rounded(linear(*operands, tile=tile), *operands)


@pytest.mark.gpu
def test_input_and_output_past_31_bits():
    if torch.cuda.mem_get_info()[0] < 9 * 2**30:
        pytest.skip("needs 9 GiB of GPU memory")
    _, weight, bias = layer("cuda", 1, 512, 512)
    x = torch.randn(2**22 + 333, 512, dtype=weight.dtype, device="cuda")
    out = linear(x, weight, bias)
    for rows in (slice(500), slice(-500, None)):
        assert_rounded(out[rows], x[rows], weight, bias)


@pytest.mark.gpu
def test_graph_replay_follows_new_data():
    operands = layer("cuda", 100, 64, 64)
    linear(*operands)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = linear(*operands)
    operands[0].normal_()
    graph.replay()
    assert_rounded(out, *operands)


@pytest.mark.gpu
def test_new_row_counts_compile_nothing(monkeypatch):
    linear(*layer("cuda", 100, 64, 72))
    compiled = []
    monkeypatch.setattr("triton.knobs.runtime.jit_cache_hook", lambda **call: compiled.append(call))
    for m in (1, 16, 17, 1024):
        linear(*layer("cuda", m, 64, 72))
    assert not compiled
    linear(*layer("cuda", 100, 96, 104))
    assert compiled
