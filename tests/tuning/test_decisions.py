"""What a trial decides, and what later calls and processes make of it."""

import itertools
import logging
from unittest import mock

import pytest
import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn

from rocm_boost import installed
from rocm_boost.tuning import results
from tests.rig.boost import BY_NAME, boosted, no_limits
from tests.tuning.track import REAL_KERNEL

SHIPPED = {"arch": "gfx1201", "set": no_limits("chunking")}


@pytest.mark.parametrize(
    ("way", "patch"),
    [("kernel", "attention-kernel"), ("chunking", "chunking"), ("kv-layout", "kv-layout")],
)
def test_the_fastest_candidate_wins_and_the_next_process_pays_nothing(track, way, patch):
    track.seconds[way] = 5e-3
    with boosted() as boost:
        first = track.call()
        assert set(track.ran) == {"stock", "kernel", "chunking", "kv-layout"}
        assert (track.choice(), boost.calls(patch), boost.warnings) == (patch, 1, [])
    with boosted():
        second = track.call()
    assert track.ran == [way]
    assert torch.equal(first, second)
    track.assert_right(first)


def test_our_real_kernel_passes_the_check(track):
    track.kernel, track.seconds = REAL_KERNEL, {"stock": 0.2, "kernel": 0.1}
    inputs = track.inputs(tokens=100)
    with boosted(disable=" ".join(BY_NAME.keys() - {"attention-kernel"})):
        track.assert_right(track.call(inputs), inputs)
        assert track.choice() == "attention-kernel"


@pytest.mark.parametrize(("speed", "choice"), [(1.04, "stock"), (1.06, "chunking")])
def test_a_winner_must_be_five_percent_faster(track, speed, choice):
    track.seconds["chunking"] = 1e-2 / speed
    with boosted():
        track.call()
        assert track.choice() == choice


def test_a_gain_inside_the_noise_does_not_count(track):
    track.seconds["chunking"] = itertools.cycle([6e-3, 12e-3, 8e-3]).__next__
    with boosted():
        track.call()
        assert track.choice() == "stock"


def test_one_outlier_does_not_cost_a_win(track):
    track.seconds["chunking"] = itertools.chain([5e-3, 5e-3, 9e-2], itertools.repeat(5e-3)).__next__
    with boosted():
        track.call()
        assert track.choice() == "chunking"


def test_a_no_is_stored_too(track):
    expected = track.call()
    with boosted():
        assert torch.equal(track.call(), expected)
    with boosted():
        assert torch.equal(track.call(), expected)
    assert track.ran == []


def test_a_clear_order_ends_the_race_early(track):
    track.seconds |= {"stock": 0.4, "kernel": 0.2, "chunking": 0.8, "kv-layout": 0.8}
    with boosted():
        track.call()
    assert track.ran.count("chunking") == 3  # The check, and two rounds.


def test_at_most_three_candidates_race_and_tune_races_them_all(track):
    with boosted():
        track.call(tokens=1100)
        assert len(track.stored()[0].timings) == 1 + 3
    with boosted(tuning="1"):
        track.call(tokens=1100)
        (result,) = track.stored()
        rows = {dict(t.way.parameters)["rows"] for t in result.timings if t.way.patch == "chunking"}
        assert result.tuned
        assert rows == {256, 512, 1024}
    with boosted(tuning="1"):
        track.call(tokens=1100)
        assert track.ran == []


@pytest.mark.parametrize(
    ("seconds", "choice"),
    [
        ({"stock": 9.7e-3, "kernel": 9.7e-3}, "chunking"),
        ({"stock": 9e-3}, "stock"),
        ({"stock": 2e-2, "kernel": 9e-3}, "attention-kernel"),
    ],
)
def test_a_shipped_rule_is_the_incumbent(track, seconds, choice):
    track.seconds |= seconds
    with boosted(**SHIPPED):
        track.call()
        assert track.choice() == choice
    with boosted(**SHIPPED) as boost:
        track.call()
        assert boost.calls("chunking") == (choice == "chunking")


def one_row_off(output):
    output = output.clone()
    output[0, 1, 599] *= 1.5
    return output


@pytest.mark.parametrize(
    "fault",
    [
        torch.zeros_like,
        one_row_off,
        lambda output: output * 1.02,
        lambda output: output * torch.nan,
        lambda output: output.float(),
        lambda output: output[:, :1],
    ],
)
def test_a_fast_but_wrong_candidate_is_rejected(track, fault):
    track.seconds["kernel"], track.faults["kernel"] = 1e-3, fault
    with boosted():
        track.assert_right(track.call())
        assert (track.choice(), track.outcomes()["attention-kernel"]) == ("stock", "wrong")


def test_a_wrong_shipped_rule_loses_its_place(track):
    track.faults["chunking"] = torch.zeros_like
    with boosted(**SHIPPED) as boost:
        track.assert_right(track.call())
        assert (track.choice(), len(boost.warnings)) == ("stock", 1)


def test_a_candidate_that_fails_leaves_the_race_to_the_others(track):
    track.faults["kernel"], track.seconds["chunking"] = lambda _: 1 / 0, 5e-3
    with boosted() as boost:
        track.assert_right(track.call())
        assert (track.choice(), track.outcomes()["attention-kernel"]) == ("chunking", "failed")
        assert len(boost.warnings) == 1
    track.faults, track.seconds["kernel"] = {}, 1e-3
    with boosted(tuning="1"):
        track.call()
        assert track.choice() == "attention-kernel"


def test_a_winner_that_fails_later_is_dropped_for_good(track):
    track.seconds["kernel"] = 5e-3
    with boosted():
        track.call()
    track.faults["kernel"] = lambda _: 1 / 0
    with boosted() as boost:
        track.assert_right(track.call())
        track.call()
        assert len(boost.warnings) == 1
    with boosted() as boost:
        track.call()
        assert (track.ran, boost.warnings) == ([], [])


@pytest.mark.parametrize(("kernel", "winner"), [(5e-3, "kernel"), (2e-2, "unfused")])
def test_under_a_repair_the_faulty_kernel_never_runs(track, kernel, winner):
    track.seconds["kernel"] = kernel
    inputs = track.inputs(head_dim=72)
    with boosted(arch="gfx1151") as boost:
        track.assert_right(track.call(inputs), inputs)
        assert set(track.ran) == {"unfused", "kernel"}
        track.call(inputs)
        assert (track.ran, boost.calls("vision-attention")) == ([winner], 2)


def test_a_trial_changes_no_input_and_no_random_state(track):
    inputs, state = track.inputs(), torch.get_rng_state()
    with boosted():
        track.call(inputs)
        assert track.stored()
    assert all(map(torch.equal, inputs, track.inputs()))
    assert torch.equal(state, torch.get_rng_state())


def test_disabling_trials_keeps_stored_results(track):
    track.seconds["kernel"] = 5e-3
    with boosted():
        track.call()
    with boosted(disable="trial"):
        track.call()
        assert track.ran == ["kernel"]
        track.call(head_dim=64)
        assert track.ran == []


def test_a_kill_switch_beats_a_stored_result_and_enable_beats_a_stored_no(track):
    track.seconds["kernel"] = 5e-3
    with boosted():
        track.call()
    with boosted(disable="attention-kernel"):
        track.call()
        assert track.ran == []
    with boosted(enable="chunking", set=no_limits("chunking")):
        track.call()
        assert track.ran == ["chunking"]


def test_set_beats_measured_parameters(track):
    track.seconds["chunking"] = 5e-3
    with boosted():
        track.call()
    with boosted(set="chunking.rows=100", log="info") as boost:
        track.call()
        assert track.ran == ["chunking"]
        assert "rows=100" in boost.said(logging.INFO)[-1]
    with boosted(set="chunking.min_tokens=601"):
        track.call()
        assert track.ran == []


def test_a_trial_under_a_kill_switch_does_not_outlive_it(track):
    track.seconds["kernel"] = 5e-3
    with boosted(disable="attention-kernel"):
        track.call()
    with boosted() as boost:
        track.call()
        assert boost.calls("attention-kernel") == 1


def test_a_result_holds_only_for_its_card_and_stack(track, monkeypatch):
    def runs_a_trial(**variables):
        with boosted(**variables):
            track.call()
        return "stock" in track.ran

    assert runs_a_trial()
    assert not runs_a_trial()
    assert runs_a_trial(arch="gfx1100")
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert runs_a_trial()
    track.machine.cards = ["gfx1101"]
    assert runs_a_trial()
    with mock.patch.object(torch.version, "hip", "7.2.0"):  # Undone before the stand-in torch is.
        assert runs_a_trial()
    monkeypatch.setattr(torch.version, "__version__", "3.0.0")
    assert runs_a_trial()
    monkeypatch.setattr(results, "KERNEL_VERSION", 99)
    assert runs_a_trial()
    version = installed.version
    for newer in ("triton", "diffusers"):
        monkeypatch.setattr(installed, "version", lambda p, n=newer: "99" if p == n else version(p))
        assert runs_a_trial()


@pytest.mark.parametrize("parameters", [{"rows": 0}, {"rows": "x"}, {"heads": 2}, {}])
def test_stored_values_are_held_to_the_patchs_limits(track, boost_home, parameters):
    with boosted():
        track.call()
        (result,) = track.stored()
    edited = results.Result(result.key, results.Way.of("chunking", parameters))
    (boost_home / "results.json").write_text(results.dumps([edited]))
    with boosted() as boost:
        track.assert_right(track.call())
        assert (track.ran, len(boost.warnings)) == ([], 1)


def test_a_long_trial_explains_itself_in_one_line(track):
    track.seconds |= {"stock": 0.4, "kernel": 0.2}
    with boosted() as boost:
        track.call()
        track.call()
    (line,) = boost.warnings
    assert "measuring diffusers.dispatch" in line


def test_the_runner_up_takes_over_from_a_winner_that_is_switched_off(track):
    track.seconds |= {"kernel": 2e-3, "chunking": 3e-3}
    with boosted():
        track.call()
    with boosted(disable="attention-kernel"):
        track.call()
        assert track.ran == ["chunking"]


def test_a_long_compilation_does_not_leave_the_verdict_to_one_sample(track):
    track.seconds["kernel"] = itertools.chain([11.0], itertools.repeat(12e-3)).__next__
    track.seconds["stock"] = itertools.chain([1e-2, 1e-2, 2e-2], itertools.repeat(1e-2)).__next__
    with boosted():
        track.call()
        assert track.choice() == "stock"


def test_graph_capture_after_one_warm_up_records_the_winner(track):
    track.seconds["kernel"] = 5e-3
    with boosted():
        track.call()
        track.machine.capturing = True
        track.call()
        assert track.ran == ["kernel"]


def test_compiled_code_uses_a_win_that_was_measured_under_a_shipped_rule(track):
    track.seconds["kernel"] = 5e-3
    with boosted(**SHIPPED):
        track.call()
        torch.compiler.reset()
        track.ran = []
        torch.compile(dispatch_attention_fn, backend="aot_eager", fullgraph=True)(*track.inputs())
        assert track.ran == ["kernel"]


def test_a_no_under_a_chosen_backend_does_not_bind_other_programs(track):
    track.seconds["kernel"] = 5e-3
    with boosted() as boost:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            track.call()
        assert boost.calls("attention-kernel") == 0
        track.call()
        assert boost.calls("attention-kernel") == 1


def test_a_fault_in_measuring_leaves_the_repair_on(track, monkeypatch):
    monkeypatch.setattr(results.Stack, "of", lambda *_: 1 / 0)
    with boosted(arch="gfx1151") as boost:
        for tokens in (600, 700):
            track.call(tokens=tokens, head_dim=72)
            assert track.ran == ["unfused"]
        assert len(boost.warnings) == 1


def test_a_repair_that_fails_once_still_takes_the_next_call(track):
    with boosted(arch="gfx1151", disable="trial") as boost:
        track.faults["unfused"] = lambda _: 1 / 0
        track.call(head_dim=72)
        track.faults = {}
        track.call(head_dim=72)
        assert (track.ran, len(boost.warnings)) == (["unfused"], 1)
