"""Our 3-D convolutions against float64: interpreted on a CPU, compiled where there is a GPU."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from rocm_boost.hardware.devices import kernel_target
from rocm_boost.ops import conv_by_taps, conv_tiles
from rocm_boost.ops.conv import conv3d
from rocm_boost.ops.conv_geometry import Geometry
from rocm_boost.ops.conv_tiles import ConvTile
from rocm_boost.ops.patch_embedding import embed_patches
from tests.rig.convolution import error_of, exact, operands, tf32

SMALL = ConvTile(64, 16, 16, 2, 1)
LAYOUTS = {
    "contiguous": lambda t: t,
    "channels last": lambda t: t.contiguous(memory_format=torch.channels_last_3d),
    "frames first": lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
    "in NaN": lambda t: F.pad(t, (1, 2, 1, 1, 1, 1, 1, 1), value=math.nan)[
        :, 1:-1, 1:-1, 1:-1, 1:-2
    ],
    "every other column": lambda t: t.repeat_interleave(2, 4)[..., ::2],
}


def triples(*values):
    return st.tuples(*[st.sampled_from(values)] * 3)


GEOMETRIES = st.builds(
    Geometry, triples(1, 1, 2, 3), triples(0, 1, 2), triples(1, 1, 2), st.sampled_from([0, 2, 5])
)
CASES = {
    "sizes": st.tuples(*map(st.sampled_from, ([1, 2], [1, 3, 20], [1, 4], [3, 7], [5, 10, 16]))),
    "outputs": st.sampled_from([1, 18]),
    "layout": st.sampled_from(list(LAYOUTS)),
    "biased": st.booleans(),
    "channels_last": st.booleans(),
}


def assert_rounded(out, x, weight, bias, geometry=Geometry(), channels_last=False):  # noqa: B008
    """Each result is the exact one, rounded once, give or take the products' own error."""
    expected = exact(x, weight, bias, geometry)
    order = torch.channels_last_3d if channels_last else torch.contiguous_format
    assert out.stride() == torch.empty(expected.shape, memory_format=order).stride()
    assert out.dtype == x.dtype
    slack = 2e-4 if x.dtype == torch.float32 else 2e-5
    torch.testing.assert_close(
        out.double(), expected, rtol=torch.finfo(x.dtype).eps / 2, atol=slack
    )


@settings(max_examples=30)
@given(
    **CASES,
    kernel=triples(1, 2, 3, 3),
    geometry=GEOMETRIES,
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
)
@pytest.mark.slow
def test_any_shape_and_layout(
    device, sizes, outputs, layout, biased, channels_last, kernel, geometry, dtype
):
    x, weight, bias = operands(sizes, outputs, kernel, dtype, device)
    assume(not geometry.why_invalid(x.shape, weight.shape))
    x, weight = LAYOUTS[layout](x), LAYOUTS[layout](weight)
    bias = bias.repeat_interleave(2)[::2] if biased else None
    options = {"causal_padding": geometry.causal_padding, "channels_last": channels_last}
    out = conv3d(x, weight, bias, *geometry[:3], **options, tile=SMALL)
    assert_rounded(out, x, weight, bias, geometry, channels_last)


@pytest.mark.parametrize("width", [7, 10, 24])
@pytest.mark.parametrize(("padding", "dilation"), [(0, 1), (1, 1), (1, 2), (4, 4), (2, 1), (5, 5)])
def test_rows_that_cross_tiles(device, width, padding, dilation):
    """The three taps of a row share one load, and are shifted into place afterwards."""
    x, weight, bias = operands((1, 2, 1, 14, width), 2, (1, 1, 3), device=device)
    geometry = Geometry(padding=(0, 0, padding), dilation=(1, 1, dilation))
    out = conv3d(x, weight, bias, *geometry[:3], tile=SMALL)
    assert_rounded(out, x, weight, bias, geometry)


def test_nan_reaches_only_the_outputs_that_read_it(device):
    x, weight, _ = operands((1, 2, 3, 6, 16), 2, device=device)
    x[0, 1, 0, 2, 15] = x[0, 0, 2, 4, 0] = math.nan
    out = conv3d(x, weight, padding=1, tile=SMALL)
    assert torch.equal(out.isnan(), exact(x, weight, None, Geometry(padding=(1, 1, 1))).isnan())


@pytest.mark.parametrize("far", range(5))
def test_offsets_past_31_bits(device, far):
    """On a CPU the memory between the elements is never touched, so it costs nothing."""
    values, weight, bias = operands((3, 3, 3, 3, 3), 2, device=device)
    strides = [*values.stride()]
    strides[far] = 2**30 + 8
    x = torch.empty_strided(values.shape, strides, dtype=values.dtype, device=device).copy_(values)
    out = conv3d(x, weight, bias, padding=1, tile=SMALL)
    assert_rounded(out, values, weight, bias, Geometry(padding=(1, 1, 1)))


def test_float32_is_split_only_while_tf32_is_allowed(device):
    x, weight, bias = operands((1, 16, 3, 4, 8), 16, dtype=torch.float32, device=device)
    errors = {}
    for is_allowed in (True, False, True):
        with tf32(is_allowed):
            errors[is_allowed] = error_of(conv3d(x, weight, bias), exact(x, weight, bias))
    # TF32 keeps 11 bits of each operand, which gives 3e-4.
    assert errors[False] < 1e-6 < errors[True] < 3e-5


def test_torchs_newer_switch_counts_too(device):
    x, weight, bias = operands((1, 16, 3, 4, 8), 16, dtype=torch.float32, device=device)
    with tf32(True):
        torch.backends.cudnn.conv.fp32_precision = "ieee"
        assert error_of(conv3d(x, weight, bias), exact(x, weight, bias)) < 1e-6


def test_weights_that_change_in_place_are_read_again(device):
    x, weight, bias = operands((1, 16, 3, 4, 8), 16, device=device)
    conv3d(x, weight, bias)
    weight.data.neg_()
    assert_rounded(conv3d(x, weight, bias), x, weight, bias)


def test_views_that_negate(device):
    tensors = operands((1, 16, 3, 4, 8), 16, (1, 1, 1), torch.float32, device)
    for negated in range(3):
        given = [torch._neg_view(t) if n == negated else t for n, t in enumerate(tensors)]
        assert_rounded(conv3d(*given), *given)


def test_an_empty_batch(device):
    assert conv3d(*operands((0, 2, 3, 4, 5), 6, device=device)).shape == (0, 6, 1, 2, 3)


def test_compiles_into_one_graph_for_every_size(device):
    def model(x, weight, bias):
        return conv3d(x, weight, bias, padding=(0, 1, 1), causal_padding=2, tile=SMALL) + 1

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for height, stance in ((5, "default"), (9, "fail_on_recompile")):
        tensors = operands((1, 4, 2, height, 8), 6, device=device)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(*tensors), model(*tensors), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w, b: conv3d(x.double(), w.double()), "or float32, not torch.float64"),
        (lambda x, w, b: conv3d(x, w, b.half()), "bias is torch.float16"),
        (lambda x, w, b: conv3d(x, w.requires_grad_()), "weight needs gradients"),
        (lambda x, w, b: conv3d(x[0], w), r"x \[batch, C"),
        (lambda x, w, b: conv3d(x, w[:, :1]), r"weight \[K, C"),
        (lambda x, w, b: conv3d(x, w, b[1:]), "bias must have shape"),
        (lambda x, w, b: conv3d(x, w, stride=(1, 1)), "one number or three"),
        (lambda x, w, b: conv3d(x, w, padding="same"), "one number or three"),
        (lambda x, w, b: conv3d(x, w, stride=0), "must be positive"),
        (lambda x, w, b: conv3d(x, w, causal_padding=-1), "cannot be negative"),
        (lambda x, w, b: conv3d(x, w, dilation=3), "larger than the padded input"),
        (lambda x, w, b: conv3d(x, w, tile=SMALL._replace(block_k=8)), "from 16"),
    ],
)
def test_bad_input(device, call, message):
    with pytest.raises(ValueError, match=message):
        call(*operands((1, 2, 3, 4, 5), 6, device=device))


@given(
    **CASES, kernel=triples(1, 2, 3), geometry=GEOMETRIES, group=st.sampled_from([1, 300, 2**26])
)
def test_by_taps(device, sizes, outputs, layout, biased, channels_last, kernel, geometry, group):
    x, weight, bias = operands(sizes, outputs, kernel, torch.float32, device)
    assume(not geometry.why_invalid(x.shape, weight.shape))
    x, weight, bias = LAYOUTS[layout](x), LAYOUTS[layout](weight), bias if biased else None

    def contiguous_only(images, kernels, *others):
        assert images.is_contiguous()
        assert kernels.is_contiguous()
        return F.conv2d(images, kernels, *others)

    with pytest.MonkeyPatch.context() as patch, tf32(False):
        patch.setattr(conv_by_taps, "GROUP_ELEMENTS", group)
        patch.setattr(torch, "conv2d", contiguous_only)
        out = conv_by_taps.conv3d_by_taps(x, weight, bias, geometry, channels_last)
    assert_rounded(out, x, weight, bias, geometry, channels_last)


def test_the_rounding_of_many_taps_does_not_add_up(device):
    x, weight, bias = operands((1, 8, 12, 12, 12), 8, (9, 3, 3), device=device)
    expected = exact(x, weight, bias)
    out = conv_by_taps.conv3d_by_taps(x, weight, bias, Geometry(), False)
    assert error_of(out, expected) < 1.5 * error_of(expected.to(x.dtype), expected)


@given(**CASES, kernel=triples(1, 2, 3), padding=triples(0, 0, 1), front=st.sampled_from([0, 1]))
def test_patches(device, sizes, outputs, layout, biased, channels_last, kernel, padding, front):
    x, weight, bias = operands(sizes, outputs, kernel, torch.float32, device)
    geometry = Geometry(kernel, padding, causal_padding=front)
    assume(not geometry.why_invalid(x.shape, weight.shape))
    x, weight, bias = LAYOUTS[layout](x), LAYOUTS[layout](weight), bias if biased else None
    out = embed_patches(x, weight, bias, geometry, channels_last)
    assert_rounded(out, x, weight, bias, geometry, channels_last)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("outputs", "kernel", "width"), [(96, (3, 3, 3), 104), (3, (3, 3, 3), 106), (80, (3, 1, 1), 51)]
)
def test_error_is_within_twice_stocks_with_every_tile(dtype, outputs, kernel, width):
    x, weight, bias = operands((2, 96, 4, 30, width), outputs, kernel, dtype, "cuda")
    geometry = Geometry(padding=(0, kernel[1] // 2, kernel[2] // 2))
    expected = exact(x, weight, bias, geometry)
    with torch.backends.cudnn.flags(enabled=dtype == torch.float32, allow_tf32=True):
        stock = error_of(F.conv3d(x, weight, bias, *geometry[:3]), expected)
    # Where the library has no TF32, its error is that of operands with 11 bits.
    limit = max(stock, 2e-4) if dtype == torch.float32 else 2 * stock
    product = conv_tiles.product(str(dtype).removeprefix("torch."), True)
    for tile in conv_tiles.conv_tiles(kernel_target(0), product, outputs, kernel[2] == 3):
        assert error_of(conv3d(x, weight, bias, *geometry[:3], tile=tile), expected) < limit
    if dtype != torch.float32:  # There its precision is the library's own.
        by_taps = conv_by_taps.conv3d_by_taps(x, weight, bias, geometry, False)
        assert error_of(by_taps, expected) < limit


@pytest.mark.gpu
def test_input_and_output_past_31_bits():
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of GPU memory")
    _, weight, bias = operands((1, 32, 1, 1, 1), 32, device="cuda")
    x = torch.randn(1, 32, 70, 1024, 1024, dtype=weight.dtype, device="cuda")
    out = conv3d(x, weight, bias, padding=(0, 0, 1))
    corner = x[:, :, -3:, -6:]
    expected = exact(corner, weight, bias, Geometry(padding=(0, 0, 1)))
    assert error_of(out[:, :, -1:, -4:], expected) < 3e-3


@pytest.mark.gpu
def test_it_needs_no_memory_but_the_output_and_the_weights():
    x, weight, bias = operands((1, 64, 6, 120, 208), 64, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = conv3d(x, weight, bias, padding=1)
    assert torch.cuda.max_memory_allocated() - before <= out.nbytes + weight.nbytes + 2**21


@pytest.mark.gpu
def test_graph_replay_follows_new_data():
    x, weight, bias = operands((1, 32, 3, 10, 16), 32, device="cuda")
    conv3d(x, weight, bias)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = conv3d(x, weight, bias)
    x.normal_(), weight.neg_()
    graph.replay()
    assert_rounded(out, x, weight, bias)


@pytest.mark.gpu
def test_new_sizes_and_channel_counts_compile_nothing(monkeypatch):
    conv3d(*operands((1, 96, 3, 10, 16), 96, device="cuda"), tile=SMALL)
    compiled = []
    monkeypatch.setattr("triton.knobs.runtime.jit_cache_hook", lambda **call: compiled.append(call))
    for sizes, outputs in (((2, 1, 3, 3, 8), 1), ((1, 17, 16, 32, 104), 160)):
        conv3d(*operands(sizes, outputs, device="cuda"), tile=SMALL)
    assert not compiled
    conv3d(*operands((1, 4, 5, 5, 16), 4, (5, 5, 3), device="cuda"), tile=SMALL)
    assert compiled
