"""chunking: its gate, its guards and its output."""

import pytest
import torch
from diffusers.models import attention_dispatch
from torch.overrides import TorchFunctionMode

from tests.rig import sdpa_callers as hosts
from tests.rig.attention import (
    assert_close,
    compiled,
    error,
    fused_kernel,
    peak_bytes,
    reference,
    rows,
    tensors,
)
from tests.rig.boost import boosted, no_limits
from tests.rig.rocm_torch import rocm_torch

SMALL = f"{no_limits('chunking')},chunking.rows=8"
CALLERS = pytest.mark.parametrize("call", [hosts.dispatcher, hosts.direct])


def chunking(**variables):
    return boosted(**{"arch": "gfx1201", "set": SMALL, **variables})


def calls_at_full_size(queries=8192, keys=8192, heads=32, head_dim=128, dtype=torch.bfloat16):
    """The rows of each fused call. Nothing is computed, and the inputs take no memory."""
    one = torch.zeros(head_dim, dtype=dtype)
    query, key = (one.expand(1, heads, tokens, head_dim) for tokens in (queries, keys))
    with fused_kernel(lambda query: query) as seen:
        hosts.dispatcher(query, key, key)
    return rows(seen)


@pytest.mark.parametrize("arch", ["gfx1151", "gfx1200", "gfx1201"])
def test_is_on_for_the_cards_that_were_timed(arch):
    with boosted(arch=arch) as boost:
        assert calls_at_full_size() == [512] * 16
        assert boost.calls("chunking") == 1


@pytest.mark.parametrize("arch", ["gfx1030", "gfx1100", "gfx1150", "gfx1250", "gfx942", None])
def test_is_off_elsewhere_until_enabled(arch):
    with boosted(arch=arch):
        assert calls_at_full_size() == [8192]
    with boosted(arch=arch, enable="chunking"):
        assert calls_at_full_size() == [512] * 16


def test_goes_by_the_card_that_holds_the_tensors():
    with rocm_torch("gfx1036", "gfx1201:xnack-") as machine, boosted(disable="trial"):
        assert calls_at_full_size() == [8192]
        machine.tensors_on = 1
        assert calls_at_full_size() == [512] * 16


@pytest.mark.parametrize("enable", [None, "chunking"])
@pytest.mark.parametrize(
    "shape",
    [{"queries": 8191}, {"keys": 8191}, {"heads": 24}, {"head_dim": 64}, {"dtype": torch.float32}],
    ids=str,
)
def test_other_shapes_stay_whole_even_when_enabled(shape, enable):
    with boosted(arch="gfx1201", enable=enable):
        assert len(calls_at_full_size(**shape)) == 1


def test_float16_was_not_timed_so_it_must_be_enabled():
    with boosted(arch="gfx1201"):
        assert len(calls_at_full_size(dtype=torch.float16)) == 1
    with boosted(enable="chunking"):
        assert len(calls_at_full_size(dtype=torch.float16)) == 16


def test_masks_were_not_timed_so_they_must_be_enabled(fused):
    inputs, mask = tensors(32), torch.ones(20, 20, dtype=torch.bool).triu()
    for enable in (None, "chunking"):
        with chunking(enable=enable):
            assert_close(hosts.dispatcher(*inputs, attn_mask=mask), reference(*inputs, mask))
    assert rows(fused) == [20, 8, 8, 4]


def test_set_changes_the_parameters_and_turns_nothing_on():
    with boosted(arch="gfx1201", set="chunking.rows=3000,chunking.heads=4"):
        assert calls_at_full_size(heads=4) == [3000, 3000, 2192]
        assert calls_at_full_size(heads=2) == [8192]
    with boosted(arch="gfx1100", set="chunking.rows=3000"):
        assert calls_at_full_size(heads=32) == [8192]


@CALLERS
@pytest.mark.parametrize(
    ("shape", "options", "expected_rows"),
    [
        ({"queries": 16}, {}, [8, 8]),
        ({"queries": 17, "batch": 3}, {}, [8, 8, 1]),
        ({"keys": 33}, {"scale": 0.3}, [8, 8, 4]),
        ({"heads": 6, "kv_heads": 2}, {"enable_gqa": True}, [8, 8, 4]),
    ],
    ids=["even", "ragged", "longer keys", "grouped"],
)
def test_matches_float64_in_the_stock_layout(call, shape, options, expected_rows, fused):
    inputs = tensors(32, **shape)
    with chunking() as boost:
        output = call(*inputs, **options)
    assert (boost.calls("chunking"), rows(fused)) == (1, expected_rows)
    assert_close(output, reference(*inputs, **options))
    assert output.stride() == call(*inputs, **options).stride()


def test_holds_one_output_and_one_chunk():
    inputs = tensors(64, queries=512, keys=16, heads=8)
    stock = peak_bytes(lambda: hosts.dispatcher(*inputs))
    with chunking() as boost:
        chunked = peak_bytes(lambda: hosts.dispatcher(*inputs))
    assert boost.calls("chunking") == 1
    assert chunked <= stock


@CALLERS
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({}, {"is_causal": True}),
        ({}, {"dropout_p": 0.5}),
        ({"grad": True}, {}),
        ({"queries": 8}, {}),
        ({"kv_heads": 1}, {}),
    ],
    ids=["causal", "dropout", "gradients", "one chunk", "broadcast keys"],
)
def test_guards_hold_even_when_enabled(call, shape, options):
    inputs = tensors(32, **shape)
    torch.manual_seed(0)
    stock = call(*inputs, **options)
    with chunking(enable="chunking") as boost:
        call(*tensors(32))  # A plan for the plain call must not serve the guarded one.
        torch.manual_seed(0)
        assert torch.equal(call(*inputs, **options), stock)
    assert (boost.calls("chunking"), boost.warnings) == (1, [])


def test_takes_tensors_that_require_gradients_once_those_are_off():
    with chunking() as boost, torch.inference_mode():
        hosts.dispatcher(*tensors(32, grad=True))
    assert boost.calls("chunking") == 1


def test_goes_by_the_dtype_of_autocast():
    inputs = tensors(32, dtype=torch.float32)
    with chunking() as boost:
        hosts.dispatcher(*inputs)
        assert boost.calls("chunking") == 0
        with torch.autocast("cpu", torch.bfloat16):
            output = hosts.dispatcher(*inputs)
    assert (boost.calls("chunking"), output.dtype) == (1, torch.bfloat16)
    assert_close(output, reference(*inputs))


def test_leaves_another_backend_alone(fused):
    with chunking(), attention_dispatch.attention_backend("_native_flash"):
        hosts.dispatcher(*tensors(32))
    assert rows(fused) == [20]


@CALLERS
def test_compiled_code_is_chunked_too(call, fused):
    inputs = tensors(32)
    with chunking() as boost:
        output = compiled(call)(*inputs)
    assert (rows(fused), boost.calls("chunking"), boost.warnings) == ([8, 8, 4], 1, [])
    assert_close(output, reference(*inputs))


def test_perturbed_attention_guidance_still_skips_the_scores():
    plain, perturbed = hosts.flux(16), hosts.flux(16, perturbed=True)
    stock = perturbed()
    with chunking() as boost:
        output = perturbed()
    assert boost.calls("chunking") == 1  # The second block is not perturbed.
    assert error(output, stock) < error(plain(), stock) / 10


def test_a_default_device_does_not_stop_it():
    inputs = tensors(32)
    torch.set_default_device("meta")
    try:
        with chunking() as boost:
            output = hosts.dispatcher(*inputs)
    finally:
        torch.set_default_device(None)
    assert boost.calls("chunking") == 1
    assert_close(output, reference(*inputs))


@CALLERS
@pytest.mark.parametrize("position", range(3))
def test_a_tensor_subclass_sees_one_whole_call(call, position, fused):
    class Tagged(torch.Tensor):
        pass

    inputs = tensors(32)
    inputs[position] = inputs[position].as_subclass(Tagged)
    with chunking():
        assert type(call(*inputs)) is Tagged
    assert rows(fused) == [20]


class Bystander(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def test_a_mode_sees_one_whole_call_even_beside_the_default_device(fused):
    inputs = tensors(32)
    with chunking(), Bystander(), torch.device("cpu"):
        hosts.dispatcher(*inputs)
    assert rows(fused) == [20]


@pytest.mark.parametrize("switch", ["chunking", "all"])
def test_the_kill_switch_restores_the_stock_call(switch, fused):
    inputs = tensors(32)
    stock = hosts.dispatcher(*inputs)
    with chunking(enable="chunking", disable=switch) as boost:
        assert torch.equal(hosts.dispatcher(*inputs), stock)
    assert (boost.calls("chunking"), rows(fused)) == (0, [20, 20])


def test_out_of_memory_passes_through_and_the_patch_stays_on():
    failure = torch.OutOfMemoryError("HIP out of memory")

    def fail(query):
        raise failure

    with chunking() as boost:
        with fused_kernel(fail) as seen, pytest.raises(torch.OutOfMemoryError) as raised:
            hosts.dispatcher(*tensors(32))
        hosts.dispatcher(*tensors(32))
    assert raised.value is failure
    assert (rows(seen), boost.calls("chunking"), boost.warnings) == ([8], 1, [])


def test_a_failure_of_our_own_gives_one_warning_and_the_stock_call():
    def fail_on_chunks(query):
        if query.size(2) == 8:
            raise RuntimeError("no kernel image")

    inputs = tensors(32)
    with chunking() as boost, fused_kernel(fail_on_chunks) as seen:
        assert_close(hosts.dispatcher(*inputs), reference(*inputs))
        hosts.dispatcher(*tensors(32, queries=30))
    assert rows(seen) == [8, 20, 30]
    assert len(boost.warnings) == 1
