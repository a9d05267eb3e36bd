"""The written-out attention against float64."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rocm_boost.ops.unfused import unfused_attention
from tests.rig.attention import (
    TOLERANCE,
    assert_close,
    fused_kernel,
    gradients,
    peak_bytes,
    reference,
    tensors,
)

DTYPES = st.sampled_from(list(TOLERANCE))
ROWS = st.sampled_from([None, 1, 3, 8, 512])
SCORES = st.sampled_from([None, 1, 40, 300, 2000])


@st.composite
def calls(draw, dtypes=DTYPES):
    """SDPA's arguments: tensors in either layout, and a mask of any broadcast shape."""
    batch, kv_heads, group = (draw(st.integers(1, 3)) for _ in range(3))
    queries, keys, head_dim = (draw(st.integers(1, 17)) for _ in range(3))
    dtype, heads = draw(dtypes), kv_heads * group
    shape = {"queries": queries, "keys": keys, "heads": heads, "kv_heads": kv_heads, "batch": batch}
    inputs = tensors(head_dim, dtype=dtype, **shape)
    inputs = [(t.contiguous() if draw(st.booleans()) else t).requires_grad_() for t in inputs]
    mask = None
    if kind := draw(st.sampled_from([None, torch.bool, dtype, torch.float32])):
        sizes = [draw(st.sampled_from([n, 1])) for n in (batch, heads, queries, keys)]
        generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
        bias = torch.randn(sizes[draw(st.integers(0, 2)) :], generator=generator)
        mask = bias > -0.3 if kind is torch.bool else bias.where(bias > -0.3, -math.inf).to(kind)
    scale = draw(st.sampled_from([None, 0.0, -0.5, 0.7]))
    return inputs, mask, (draw(st.booleans()), scale, group > 1)


@settings(max_examples=200)
@given(calls(), ROWS, SCORES)
@pytest.mark.slow
def test_output_is_float64s_within_one_rounding(call, rows, scores):
    inputs, mask, options = call
    with torch.no_grad():
        output = unfused_attention(*inputs, mask, 0.0, *options, rows=rows, scores=scores)
        expected = reference(*inputs, mask, *options)
    assert output.dtype == inputs[0].dtype
    rounding = torch.finfo(output.dtype).eps / 2
    slack = 1e-13 if output.dtype == torch.float64 else 1e-5
    torch.testing.assert_close(output.double(), expected, rtol=rounding, atol=slack)


@given(calls(st.just(torch.float64)), ROWS, SCORES, st.booleans())
def test_gradients_are_float64s(call, rows, scores, recompute):
    inputs, mask, options = call
    pieces = {"rows": rows, "scores": scores, "recompute": recompute}
    output = unfused_attention(*inputs, mask, 0.0, *options, **pieces)
    expected = reference(*inputs, mask, *options)
    torch.testing.assert_close(gradients(output, inputs), gradients(expected, inputs))


@given(calls(st.just(torch.float64)))
def test_the_reference_reads_the_arguments_as_sdpa_does(call):
    inputs, mask, (causal, scale, grouped) = call
    options = {"is_causal": causal and mask is None, "scale": scale, "enable_gqa": grouped}
    mask = mask.double() if mask is not None and mask.is_floating_point() else mask
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        stock = torch.nn.functional.scaled_dot_product_attention(*inputs, mask, **options)
    torch.testing.assert_close(reference(*inputs, mask, **options), stock)


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 133_120), (torch.float16, 60_000)])
def test_very_large_inputs_give_no_nan(dtype, size):
    query, _, value = tensors(72, dtype=dtype)
    query = torch.full_like(query, size)
    assert_close(unfused_attention(query, query, value), reference(query, query, value))


def test_nan_in_one_batch_entry_stays_there():
    query, key, value = tensors(16)
    key[1] = math.nan
    output = unfused_attention(query, key, value, rows=8)
    assert_close(output[0], reference(query[0], key[0], value[0]))
    assert output[1].isnan().all()


def test_it_leaves_its_inputs_and_the_random_state_alone():
    inputs, bias = tensors(16, dtype=torch.float32), torch.zeros(2, 2, 20, 20)
    before = [tensor.clone() for tensor in (*inputs, bias, torch.get_rng_state())]
    with fused_kernel() as fused_calls:
        unfused_attention(*inputs, bias, causal=True, rows=8)
    torch.testing.assert_close([*inputs, bias, torch.get_rng_state()], before, rtol=0, atol=0)
    assert fused_calls == []


def test_dropout_of_one_gives_zeros():
    assert not unfused_attention(*tensors(16), dropout_p=1.0, rows=8).any()


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"mask": torch.zeros(1, 2048)}])
def test_memory_at_a_32nd_of_a_2048_pixel_decode_is_under_a_32nd_of_a_gibibyte(options):
    inputs = tensors(512, queries=2048, batch=1, heads=1)
    peak = peak_bytes(lambda: unfused_attention(*inputs, **options))
    assert peak - inputs[0].nbytes < 2**30 / 32


def test_many_heads_are_taken_a_few_at_a_time():
    inputs = tensors(64, queries=1024, batch=2, heads=16, kv_heads=8)
    peak = peak_bytes(lambda: unfused_attention(*inputs, grouped=True, scores=2**18))
    assert peak - inputs[0].nbytes < 24 * 2**18
