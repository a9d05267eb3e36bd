"""What `runs` says of real calls through Diffusers, on a card whose times the test sets."""

import pytest
import torch

import rocm_boost
from rocm_boost.calls.linear.spec import LinearSpec
from rocm_boost.dispatch import gain
from rocm_boost.hardware.devices import Device
from rocm_boost.tuning import conditions
from rocm_boost.tuning.results import STOCK, Candidate, Result, Saving, Timing
from tests.rig.boost import boosted
from tests.rig.installation import patch
from tests.rig.records import record_this_process

RIVALS = "chunking kv-layout"


def last_run():
    record_this_process()
    return rocm_boost.status()["runs"][0]


def test_the_estimate_is_the_trials_gain_at_each_calls_own_size(scripted):
    scripted.seconds |= {"stock": 0.030, "kernel": 0.010}
    scripted.pace = lambda way, queries, keys: queries * keys / 1000**2
    with boosted(disable=RIVALS):
        start = scripted.now
        for _ in range(3):
            scripted.call(tokens=1000)
        first = last_run()
        assert 0 < first["trial_seconds"] <= round(scripted.now - start, 3)
    assert first["estimated_seconds_saved"] == pytest.approx(3 * 0.020)
    with boosted(disable=RIVALS):  # Another process, and another size in that class.
        scripted.call(tokens=900)
        second = last_run()
    assert second["estimated_seconds_saved"] == pytest.approx(0.020 * 0.9**2, rel=1e-3)
    kernel = patch(second, "attention-kernel")
    assert (kernel["calls"], kernel["estimated_calls"], kernel["speedup"]) == (1, 1, 3.0)
    assert (second["trial_seconds"], second["reasons"]) == (0, [])


def test_workers_add_up(scripted):
    scripted.seconds |= {"stock": 0.030, "kernel": 0.010}
    for worker, calls in enumerate((2, 5)):
        with boosted(disable=RIVALS):
            for _ in range(calls):
                scripted.call()
            record_this_process(token=f"{worker:08x}")
    (run,) = rocm_boost.status()["runs"]
    assert (run["processes"], patch(run, "attention-kernel")["calls"]) == (2, 7)
    assert run["estimated_seconds_saved"] == pytest.approx(7 * 0.020)


@pytest.mark.parametrize(
    ("card", "name", "variables", "head_dim", "kind"),
    [
        ("gfx1100", "attention-kernel", {"enable": "attention-kernel"}, 32, "speed-up"),
        ("gfx1151", "vision-attention", {}, 72, "repair"),
    ],
    ids=["never timed", "timed against our own repair"],
)
def test_no_saving_is_claimed_without_a_timing_of_the_stock_call(
    scripted, card, name, variables, head_dim, kind
):
    scripted.seconds |= {"unfused": 0.5, "kernel": 0.010}
    with boosted(arch=card, **variables):
        scripted.call(head_dim=head_dim)
        run = last_run()
    assert patch(run, "attention-kernel")["calls"] == 1
    assert (patch(run, name)["calls"], patch(run, name)["kind"]) == (1, kind)
    assert run["estimated_seconds_saved"] is None


def test_calls_for_a_graph_are_counted_apart_and_claim_no_saving(scripted):
    scripted.seconds |= {"stock": 0.030, "kernel": 0.010}
    with boosted(disable=RIVALS), conditions.warm_up_for_graph():
        scripted.call()
        kernel = patch(last_run(), "attention-kernel")
    assert (kernel["graph_calls"], kernel["speedup"]) == (1, 3.0)
    assert kernel["estimated_seconds_saved"] is None


def test_a_lost_trial_explains_more_than_the_small_calls_before_it(scripted):
    with boosted(disable=RIVALS):
        scripted.call(tokens=8)
        scripted.call()
        run = last_run()
    assert run["reasons"][0].endswith("measured here: nothing beat the stock call")
    assert "too small" in run["reasons"][1]
    assert run["disabled"] == RIVALS.split()


def test_a_trial_that_could_not_run_is_the_reason(scripted):
    with boosted(), conditions.paused("the host is busy"):
        scripted.call()
        assert last_run()["reasons"][0].endswith("as the host is busy")


@pytest.mark.parametrize(
    ("variables", "reason"),
    [({"arch": "gfx942"}, "only under `rocm-boost tune`"), ({"disable": "trial"}, "are disabled")],
)
def test_a_small_first_call_hides_no_reason_that_the_owner_can_act_on(scripted, variables, reason):
    with boosted(**variables):
        scripted.call(tokens=8)
        scripted.call()
        run = last_run()
    assert run["reasons"][0].endswith(reason)
    assert patch(run, "chunking")["reason"].endswith(reason)


def test_a_repair_does_not_hide_why_nothing_was_boosted(scripted):
    with boosted():
        scripted.call(tokens=8, head_dim=512)
        scripted.call(tokens=8)
        run = last_run()
    assert patch(run, "wide-heads")["calls"] == 1
    assert run["reasons"] == ["a call at diffusers.dispatch: it is too small to repay a trial"]


def test_a_fixed_cost_of_the_stock_call_does_not_grow_with_the_call(scripted):
    def pace(way, queries, keys):
        return queries * keys / 600**2 + 2 * (way == "stock")

    scripted.pace = pace
    with boosted(disable=RIVALS):
        scripted.call(tokens=600)
    with boosted(disable=RIVALS):
        scripted.call(tokens=1000)
        assert last_run()["estimated_seconds_saved"] == pytest.approx(0.020)


@pytest.mark.parametrize(
    ("rows", "known", "ms"),
    [
        (2000, {"work": 1000}, 1.2),
        (500, {"work": 1000}, 0.3),
        (1500, {"work": 1000, "savings": (Saving(2000, 0.8),)}, 0.7),
        (4000, {"work": 1000, "savings": (Saving(2000, 0.8),)}, 1.2),
        (2002, {"work": 1000, "savings": (Saving(1001, 0.7),)}, 1.4),
        (2000, {"work": 1000, "savings": (Saving(1001, 0.5),)}, 0.5),
        (1000, {}, 0.6),
        (999, {}, None),
    ],
    ids=["up", "down", "between", "beyond", "noisy up", "noisy down", "format 1", "and resized"],
)
def test_how_a_saving_grows_with_the_call(rows, known, ms):
    spec, ours = LinearSpec(Device(0, "card"), "float16", rows, 4096, 4096), Candidate("gemm")
    timings = (Timing(STOCK, "timed", 1.0), Timing(ours, "timed", 0.4))
    result = Result(None, ours, timings, "M 1000", **known)
    assert gain.estimate(spec, ours, result) == (2.5, ms and pytest.approx(ms / 1e3))


def test_training_is_the_reason(scripted):
    with boosted(), torch.enable_grad():
        scripted.call(tokens=8)
        scripted.call([tensor.requires_grad_() for tensor in scripted.inputs()])
        assert "gradient" in last_run()["reasons"][0]


@pytest.mark.parametrize("path", ["/home/a client/x.so", r"C:\Users\a client\x.so"])
def test_a_failure_is_kept_without_the_folders_that_it_names(scripted, path):
    def fail(_):
        raise OSError(f"cannot open {path}: 1/2 read")

    scripted.faults["kernel"] = fail
    with boosted(enable="attention-kernel"):
        scripted.call()
        run = last_run()
    assert patch(run, "attention-kernel")["failure"] == "OSError: cannot open x.so: 1/2 read"
