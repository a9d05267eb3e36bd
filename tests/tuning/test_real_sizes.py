"""Where a repair would cost too much, our kernel stands in after a check on a slice."""

import contextlib
from unittest import mock

import pytest
import torch
from vllm.utils import mem_utils

from rocm_boost.routes import attention_call
from rocm_boost.routes.attention_call import AttentionCall
from tests.attention.support import faulty_kernel, kernel_that_does_not_launch, no_fused_kernel
from tests.rig.boost import boosted
from tests.tuning.track import Track

TOWER = {"tokens": 1200, "heads": 4, "head_dim": 72}


@pytest.fixture
def track(monkeypatch):
    with Track(monkeypatch).running("gfx1151") as track, faulty_kernel():
        yield track


@pytest.fixture
def repaired(track, monkeypatch):
    """The shape of each query that the written-out form has been given."""
    shapes, unfused = [], AttentionCall.unfused

    def spy(call, *args, **kwargs):
        shapes.append(tuple(call.query.shape))
        return unfused(call, *args, **kwargs)

    monkeypatch.setattr(AttentionCall, "unfused", spy)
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
    return mock.patch.object(attention_call, "_TOO_SLOW_TO_RACE", 1e9)


@pytest.mark.parametrize("moment", [vllm_profiling, too_slow_to_race])
def test_the_written_out_form_sees_only_a_slice(track, repaired, moment):
    """vllm-project/vllm#27706"""
    inputs = track.inputs(**TOWER)
    with boosted(set="trial.total_seconds=0") as boost, moment():
        for _ in range(2):
            track.assert_right(track.call(inputs), inputs)
        assert track.outcomes() == {"attention-kernel": "untimed"}
    assert repaired == [(1, 2, 192, 72)]
    assert (boost.calls("attention-kernel"), boost.warnings) == (2, [])


@pytest.mark.parametrize("dummy", [0.0, 1.0])
def test_dummy_data_neither_stops_the_check_nor_hides_a_wrong_kernel(track, repaired, dummy):
    inputs = [torch.full_like(tensor, dummy) for tensor in track.inputs(**TOWER)]
    track.kernel = lambda query, key, value, **_: value[:, :, : query.size(2)].clone()
    state = torch.get_rng_state()
    with boosted() as boost, vllm_profiling():
        track.assert_right(track.call(inputs), inputs)
        assert track.outcomes() == {"attention-kernel": "wrong"}
    assert boost.calls("attention-kernel") == 0
    assert repaired[-1] == (1, 4, 1200, 72)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_call_that_needs_no_repair_still_gets_no_trial_during_profiling(track):
    with boosted(), vllm_profiling():
        track.call()
        assert track.stored() == []


def test_a_small_repaired_call_is_raced(track):
    with boosted():
        track.call(**TOWER)
        assert track.outcomes()["attention-kernel"] == "timed"


def test_our_kernel_stands_in_where_there_is_no_fused_kernel_and_no_room(monkeypatch):
    with Track(monkeypatch).running("gfx1101") as track, no_fused_kernel(track.machine):
        track.machine.free_bytes, inputs = 40 * 2**20, track.inputs(**TOWER)
        with boosted() as boost, vllm_profiling():
            track.assert_right(track.call(inputs), inputs)
    assert (boost.calls("attention-kernel"), boost.calls("attention-fallback")) == (1, 1)


def test_our_kernel_races_the_fallback_where_the_fused_kernel_does_not_launch(monkeypatch):
    with Track(monkeypatch).running("gfx1201") as track, kernel_that_does_not_launch() as launched:
        track.seconds["kernel"] = 1e-3
        with boosted() as boost:
            track.assert_right(track.call())
    assert (boost.calls("attention-kernel"), launched) == (1, [])
