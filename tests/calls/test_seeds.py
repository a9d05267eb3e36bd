"""Seeded inputs keep a call's layout, at its own sizes and at others."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rocm_boost.calls.launch import batches
from rocm_boost.calls.linear.call import LinearCall
from rocm_boost.calls.sdpa.call import SdpaCall
from rocm_boost.calls.sdpa.stock import SDPA
from rocm_boost.calls.seeds import Seeds
from tests.rig.attention import assert_close, reference

CPU = torch.device("cpu")
SIZES = st.lists(st.integers(1, 5), min_size=4, max_size=4)


@given(SIZES, SIZES, st.permutations(range(4)))
def test_the_order_of_dimensions_is_kept_and_no_elements_overlap(shape, resized, order):
    tensor = torch.zeros(shape).permute(order)
    assert Seeds(CPU).like(tensor).stride() == tensor.stride()
    other = Seeds(CPU).like(tensor, resized)
    assert (list(other.shape), other.unique().numel()) == (resized, other.numel())
    kept = [dim for dim in range(4) if min(tensor.size(dim), resized[dim]) > 1]
    assert sorted(kept, key=other.stride) == sorted(kept, key=tensor.stride)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32, torch.bool])
def test_the_values_repeat_and_the_programs_random_state_is_left_alone(dtype):
    tensor, state = torch.zeros(8, 8, dtype=dtype), torch.get_rng_state()
    assert torch.equal(Seeds(CPU).like(tensor), Seeds(CPU).like(tensor))
    assert torch.equal(torch.get_rng_state(), state)


def test_gaps_alignment_and_broadcasts_are_kept_but_not_a_whole_cache():
    like = Seeds(CPU).like
    fused = torch.zeros(10, 3, 2, 12)[:, 1]
    assert (like(fused, (20, 2, 12)).stride(), like(fused).storage_offset()) == ((72, 12, 1), 8)
    assert like(torch.zeros(1, 8).expand(4, 8), (6, 8)).stride() == (0, 1)
    assert like(torch.zeros(2, 10_000, 8)[:, :10]).untyped_storage().nbytes() == 2 * 10 * 8 * 4


@given(st.integers(1, 300), st.integers(1, 9), st.data())
def test_a_batch_has_the_sizes_that_were_asked_for(longest, sequences, data):
    tokens = data.draw(st.integers(longest + sequences - 1, longest * sequences))
    lengths = batches.lengths({"tokens": tokens, "sequences": sequences, "longest": longest})
    assert (sum(lengths), len(lengths), max(lengths)) == (tokens, sequences, longest)
    assert min(lengths) > 0


@pytest.mark.parametrize(
    "mask",
    [None, torch.zeros(2, 1, 1, 9, dtype=torch.bool), torch.zeros(7, 9), torch.zeros(2, 4, 7, 9)],
    ids=["none", "padding", "plain", "whole"],
)
def test_seeded_attention_has_an_answer_at_any_size(mask):
    query, key = torch.zeros(2, 7, 4, 16).transpose(1, 2), torch.zeros(2, 2, 9, 16)
    call = SdpaCall(query, key, key, mask, 0.0, False, 1.0, True, None, SDPA)
    seeded = call.seeded({"batch": 3, "queries": 20, "keys": 2})
    assert seeded.describe().sizes == {"batch": 3, "queries": 20, "keys": 2}
    assert (seeded.describe().shape, seeded.describe().strided) == (call.describe().shape, True)
    output = seeded.stock()
    assert_close(output, reference(*seeded.inputs(), seeded.mask, scale=1.0, enable_gqa=True))
    assert output.norm(dim=-1).min() > 0
    assert 0.5 < (seeded.query[:, :2] @ seeded.key.mT).std() < 2


def test_a_seeded_slice_takes_no_more_memory_than_its_elements():
    heads = torch.zeros(1, 50, 16, 8).transpose(1, 2)[:, :2]
    seeded = SdpaCall(heads, heads, heads, None, 0.0, False, None, False, None, SDPA).seeded({})
    assert [tensor.untyped_storage().nbytes() for tensor in seeded.inputs()] == [heads.nbytes] * 3


def test_a_seeded_linear_layer_has_weights_of_its_own():
    call = LinearCall(torch.zeros(2, 3, 64), torch.zeros(32, 64), torch.zeros(32), None, None)
    output = call.seeded({"m": 50}).stock()
    assert output.shape == (50, 32)
    assert 1 < output.std() < 2
    assert not any(tensor.any() for tensor in (call.x, call.weight, call.bias))
