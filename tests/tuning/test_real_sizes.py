"""Where a repair would cost too much, our kernel stands in after a check on a slice."""

import contextlib
from unittest import mock

import pytest
import torch
from vllm.utils import mem_utils

from rocm_boost.calls.sdpa import call as sdpa_call
from rocm_boost.calls.sdpa.call import SdpaCall
from tests.rig.attention import faulty_kernel, kernel_that_does_not_launch, no_fused_kernel
from tests.rig.boost import boosted
from tests.rig.scripted_trial import ScriptedTrial

pytestmark = pytest.mark.slow

TOWER = {"tokens": 1200, "heads": 4, "head_dim": 72}


@pytest.fixture
def scripted(monkeypatch):
    with ScriptedTrial(monkeypatch).running("gfx1151") as scripted, faulty_kernel():
        yield scripted


@pytest.fixture
def repaired(scripted, monkeypatch):
    """The shape of each query that the written-out form has been given."""
    shapes, unfused = [], SdpaCall.unfused

    def spy(call, *args, **kwargs):
        shapes.append(tuple(call.query.shape))
        return unfused(call, *args, **kwargs)

    monkeypatch.setattr(SdpaCall, "unfused", spy)
    return shapes


@contextlib.contextmanager
def vllm_profiling():
    with (
        mock.patch.object(mem_utils.MemorySnapshot, "measure"),
        mock.patch.object(mem_utils, "torch", mock.Mock(device=torch.device)),
        mock.patch.object(mem_utils, "current_platform", create=True),
        mem_utils.memory_profiling(mem_utils.MemorySnapshot(device="cpu"), weights_memory=0),
    ):
        yield


def too_slow_to_race():
    return mock.patch.object(sdpa_call, "_TOO_SLOW_TO_RACE", 1e9)


@pytest.mark.parametrize("moment", [vllm_profiling, too_slow_to_race])
def test_the_written_out_form_sees_only_a_slice(scripted, repaired, moment):
    """vllm-project/vllm#27706"""
    inputs = scripted.inputs(**TOWER)
    with boosted(set="trial.total_seconds=0") as boost, moment():
        for _ in range(2):
            scripted.assert_right(scripted.call(inputs), inputs)
        assert scripted.outcomes() == {"attention-kernel": "untimed"}
    assert repaired == [(1, 2, 192, 72)] * 2  # The program's data, and seeded data.
    assert (boost.calls("attention-kernel"), boost.warnings) == (2, [])


@pytest.mark.parametrize("dummy", [0.0, 1.0])
def test_dummy_data_neither_stops_the_check_nor_hides_a_wrong_kernel(scripted, repaired, dummy):
    inputs = [torch.full_like(tensor, dummy) for tensor in scripted.inputs(**TOWER)]
    scripted.kernel = lambda query, key, value, **_: value[:, :, : query.size(2)].clone()
    state = torch.get_rng_state()
    with boosted() as boost, vllm_profiling():
        scripted.assert_right(scripted.call(inputs), inputs)
        assert scripted.outcomes() == {"attention-kernel": "wrong"}
    assert boost.calls("attention-kernel") == 0
    assert repaired[-1] == (1, 4, 1200, 72)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_call_that_needs_no_repair_still_gets_no_trial_during_profiling(scripted):
    with boosted(), vllm_profiling():
        scripted.call()
        assert scripted.stored() == []


def test_a_small_repaired_call_is_raced(scripted):
    with boosted():
        scripted.call(**TOWER)
        assert scripted.outcomes()["attention-kernel"] == "timed"


def test_our_kernel_stands_in_where_there_is_no_fused_kernel_and_no_room(monkeypatch):
    with (
        ScriptedTrial(monkeypatch).running("gfx1101") as scripted,
        no_fused_kernel(scripted.machine),
    ):
        scripted.machine.free_bytes, inputs = 40 * 2**20, scripted.inputs(**TOWER)
        with boosted() as boost, vllm_profiling():
            scripted.assert_right(scripted.call(inputs), inputs)
    assert (boost.calls("attention-kernel"), boost.calls("attention-fallback")) == (1, 1)


def test_our_kernel_races_the_fallback_where_the_fused_kernel_does_not_launch(monkeypatch):
    with (
        ScriptedTrial(monkeypatch).running("gfx1201") as scripted,
        kernel_that_does_not_launch() as launched,
    ):
        scripted.seconds["kernel"] = 1e-3
        with boosted() as boost:
            scripted.assert_right(scripted.call())
    assert (boost.calls("attention-kernel"), launched) == (1, [])
