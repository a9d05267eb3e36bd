"""What a trial decides, and what later calls and processes make of it."""

import itertools
import logging
from unittest import mock

import pytest
import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn

from rocm_boost import installed
from rocm_boost.tuning import results, store
from tests.rig.boost import BY_NAME, boosted, no_limits
from tests.rig.scripted_trial import REAL_KERNEL

SHIPPED = {"arch": "gfx1201", "set": no_limits("chunking")}


@pytest.mark.parametrize(
    ("way", "patch"),
    [("kernel", "attention-kernel"), ("chunking", "chunking"), ("kv-layout", "kv-layout")],
)
def test_the_fastest_candidate_wins_and_the_next_process_pays_nothing(scripted, way, patch):
    scripted.seconds[way] = 5e-3
    with boosted() as boost:
        first = scripted.call()
        assert set(scripted.ran) == {"stock", "kernel", "chunking", "kv-layout"}
        assert (scripted.choice(), boost.calls(patch), boost.warnings) == (patch, 1, [])
    with boosted():
        second = scripted.call()
    assert scripted.ran == [way]
    assert torch.equal(first, second)
    scripted.assert_right(first)


@pytest.mark.slow
def test_our_real_kernel_passes_the_check(scripted):
    scripted.kernel, scripted.seconds = REAL_KERNEL, {"stock": 0.2, "kernel": 0.1}
    inputs = scripted.inputs(tokens=100)
    with boosted(disable=" ".join(BY_NAME.keys() - {"attention-kernel"})):
        scripted.assert_right(scripted.call(inputs), inputs)
        assert scripted.choice() == "attention-kernel"


@pytest.mark.parametrize(("speed", "choice"), [(1.04, "stock"), (1.06, "chunking")])
def test_a_winner_must_be_five_percent_faster(scripted, speed, choice):
    scripted.seconds["chunking"] = 1e-2 / speed
    with boosted():
        scripted.call()
        assert scripted.choice() == choice


def test_a_gain_inside_the_noise_does_not_count(scripted):
    scripted.seconds["chunking"] = itertools.cycle([6e-3, 14e-3, 10e-3]).__next__
    # One candidate, or three could each fall on one beat of the cycle, and really differ.
    with boosted(set="chunking.rows=256"):
        scripted.call()
        assert scripted.choice() == "stock"


def test_one_outlier_does_not_cost_a_win(scripted):
    scripted.seconds["chunking"] = itertools.chain(
        [5e-3, 5e-3, 9e-2], itertools.repeat(5e-3)
    ).__next__
    with boosted():
        scripted.call()
        assert scripted.choice() == "chunking"


def test_a_no_is_stored_too(scripted):
    expected = scripted.call()
    with boosted():
        assert torch.equal(scripted.call(), expected)
    with boosted():
        assert torch.equal(scripted.call(), expected)
    assert scripted.ran == []


def test_a_clear_order_ends_the_race_early(scripted):
    scripted.seconds |= {"stock": 3.0, "chunking": 6.0}
    with boosted(disable="attention-kernel,kv-layout"):
        scripted.call()
    assert scripted.ran.count("chunking") == 4  # Two checks, and two rounds.


def test_tune_races_them_all_again_once(scripted):
    with boosted():
        scripted.call(tokens=1100)
    with boosted(tuning="1"):
        scripted.call(tokens=1100)
        assert set(scripted.ran) == {"stock", "kernel", "chunking", "kv-layout"}
        (result,) = scripted.stored()
        rows = {
            dict(t.candidate.parameters)["rows"]
            for t in result.timings
            if t.candidate.patch == "chunking"
        }
        assert result.tuned
        assert rows == {256, 512, 1024}
    with boosted(tuning="1"):
        scripted.call(tokens=1100)
        assert scripted.ran == []


@pytest.mark.parametrize(
    ("seconds", "choice"),
    [
        ({"stock": 9.7e-3, "kernel": 9.7e-3}, "chunking"),
        ({"stock": 9e-3}, "stock"),
        ({"stock": 2e-2, "kernel": 9e-3}, "attention-kernel"),
    ],
)
def test_a_shipped_rule_is_the_incumbent(scripted, seconds, choice):
    scripted.seconds |= seconds
    with boosted(**SHIPPED):
        scripted.call()
        assert scripted.choice() == choice
    with boosted(**SHIPPED) as boost:
        scripted.call()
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
def test_a_fast_but_wrong_candidate_is_rejected(scripted, fault):
    scripted.seconds["kernel"], scripted.faults["kernel"] = 1e-3, fault
    with boosted():
        scripted.assert_right(scripted.call())
        assert (scripted.choice(), scripted.outcomes()["attention-kernel"]) == ("stock", "wrong")


def test_a_wrong_shipped_rule_loses_its_place(scripted):
    scripted.faults["chunking"] = torch.zeros_like
    with boosted(**SHIPPED) as boost:
        scripted.assert_right(scripted.call())
        assert (scripted.choice(), len(boost.warnings)) == ("stock", 1)


def test_a_candidate_that_fails_leaves_the_race_to_the_others(scripted):
    scripted.faults["kernel"], scripted.seconds["chunking"] = lambda _: 1 / 0, 5e-3
    with boosted() as boost:
        scripted.assert_right(scripted.call())
        assert (scripted.choice(), scripted.outcomes()["attention-kernel"]) == (
            "chunking",
            "failed",
        )
        assert len(boost.warnings) == 1
    scripted.faults, scripted.seconds["kernel"] = {}, 1e-3
    with boosted(tuning="1"):
        scripted.call()
        assert scripted.choice() == "attention-kernel"


def test_a_winner_that_fails_later_is_dropped_for_good(scripted):
    scripted.seconds["kernel"] = 5e-3
    with boosted():
        scripted.call()
    scripted.faults["kernel"] = lambda _: 1 / 0
    with boosted() as boost:
        scripted.assert_right(scripted.call())
        scripted.call()
        assert len(boost.warnings) == 1
    scripted.faults, failed = {}, scripted.stored()[0].choice
    with boosted() as boost:
        scripted.call()
        assert (scripted.stored()[0].choice.patch, boost.warnings) == ("attention-kernel", [])
    assert scripted.stored()[0].choice != failed


@pytest.mark.parametrize(("kernel", "winner"), [(5e-3, "kernel"), (2e-2, "unfused")])
def test_under_a_repair_the_faulty_kernel_never_runs(scripted, kernel, winner):
    scripted.seconds["kernel"] = kernel
    inputs = scripted.inputs(head_dim=72)
    with boosted(arch="gfx1151") as boost:
        scripted.assert_right(scripted.call(inputs), inputs)
        assert set(scripted.ran) == {"unfused", "kernel"}
        scripted.call(inputs)
        assert (scripted.ran, boost.calls("vision-attention")) == ([winner], 2)


def test_a_trial_changes_no_input_and_no_random_state(scripted):
    inputs, state = scripted.inputs(), torch.get_rng_state()
    with boosted():
        scripted.call(inputs)
        assert scripted.stored()
    assert all(map(torch.equal, inputs, scripted.inputs()))
    assert torch.equal(state, torch.get_rng_state())


def test_disabling_trials_keeps_stored_results(scripted):
    scripted.seconds["kernel"] = 5e-3
    with boosted():
        scripted.call()
    with boosted(disable="trial"):
        scripted.call()
        assert scripted.ran == ["kernel"]
        scripted.call(head_dim=64)
        assert scripted.ran == []


def test_a_kill_switch_beats_a_stored_result_and_enable_beats_a_stored_no(scripted):
    scripted.seconds["kernel"] = 5e-3
    with boosted():
        scripted.call()
    with boosted(disable="attention-kernel") as boost:
        scripted.call()
        assert ("kernel" in scripted.ran, boost.calls("attention-kernel")) == (False, 0)
    with boosted(enable="chunking", set=no_limits("chunking")):
        scripted.call()
        assert scripted.ran == ["chunking"]


def test_set_beats_measured_parameters(scripted):
    scripted.seconds["chunking"] = 5e-3
    with boosted():
        scripted.call()
    with boosted(set="chunking.rows=100", log="info") as boost:
        scripted.call()
        assert scripted.ran == ["chunking"]
        assert "rows=100" in boost.said(logging.INFO)[-1]
    with boosted(set="chunking.min_tokens=601"):
        scripted.call()
        assert "chunking" not in scripted.ran


def test_a_trial_under_a_kill_switch_does_not_outlive_it(scripted):
    scripted.seconds["kernel"] = 5e-3
    with boosted(disable="attention-kernel"):
        scripted.call()
    with boosted() as boost:
        scripted.call()
        assert boost.calls("attention-kernel") == 1


def test_a_result_holds_only_for_its_card_and_stack(scripted, monkeypatch):
    def runs_a_trial(**variables):
        with boosted(**variables):
            scripted.call()
        return "stock" in scripted.ran

    assert runs_a_trial()
    assert not runs_a_trial()
    assert runs_a_trial(arch="gfx1100")
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert runs_a_trial()
    scripted.machine.cards = ["gfx1101"]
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
def test_stored_values_are_held_to_the_patchs_limits(scripted, boost_home, parameters):
    with boosted():
        scripted.call()
        (result,) = scripted.stored()
    edited = results.Result(result.key, results.Candidate.of("chunking", parameters))
    store.Store(boost_home).update([edited])
    with boosted() as boost:
        scripted.assert_right(scripted.call())
        assert (scripted.ran, len(boost.warnings)) == ([], 1)


def test_a_long_trial_explains_itself_in_one_line(scripted):
    scripted.seconds |= {"stock": 0.4, "kernel": 0.2}
    with boosted() as boost:
        scripted.call()
        scripted.call()
    (line,) = boost.warnings
    assert "measuring diffusers.dispatch" in line


def test_the_runner_up_takes_over_from_a_winner_that_is_switched_off(scripted):
    scripted.seconds |= {"kernel": 2e-3, "chunking": 3e-3}
    with boosted():
        scripted.call()
    with boosted(disable="attention-kernel,trial"):
        scripted.call()
        assert scripted.ran == ["chunking"]


def test_a_long_compilation_does_not_leave_the_verdict_to_one_sample(scripted):
    scripted.seconds["kernel"] = itertools.chain([11.0], itertools.repeat(12e-3)).__next__
    scripted.seconds["stock"] = itertools.chain([1e-2, 1e-2, 2e-2], itertools.repeat(1e-2)).__next__
    with boosted():
        scripted.call()
        assert scripted.choice() == "stock"


def test_graph_capture_after_one_warm_up_records_the_winner(scripted):
    scripted.seconds["kernel"] = 5e-3
    with boosted():
        scripted.call()
        scripted.machine.capturing = True
        scripted.call()
        assert scripted.ran == ["kernel"]


def test_compiled_code_uses_a_win_that_was_measured_under_a_shipped_rule(scripted):
    scripted.seconds["kernel"] = 5e-3
    with boosted(**SHIPPED):
        scripted.call()
        torch.compiler.reset()
        scripted.ran = []
        torch.compile(dispatch_attention_fn, backend="aot_eager", fullgraph=True)(
            *scripted.inputs()
        )
        assert scripted.ran == ["kernel"]


def test_a_no_under_a_chosen_backend_does_not_bind_other_programs(scripted):
    scripted.seconds["kernel"] = 5e-3
    with boosted() as boost:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            scripted.call()
        assert boost.calls("attention-kernel") == 0
        scripted.call()
        assert boost.calls("attention-kernel") == 1


def test_a_fault_in_measuring_leaves_the_repair_on(scripted, monkeypatch):
    monkeypatch.setattr(results.Stack, "of", lambda *_: 1 / 0)
    with boosted(arch="gfx1151") as boost:
        for tokens in (600, 700):
            scripted.call(tokens=tokens, head_dim=72)
            assert scripted.ran == ["unfused"]
        assert len(boost.warnings) == 1


def test_a_repair_that_fails_once_still_takes_the_next_call(scripted):
    with boosted(arch="gfx1151", disable="trial") as boost:
        scripted.faults["unfused"] = lambda _: 1 / 0
        scripted.call(head_dim=72)
        scripted.faults = {}
        scripted.call(head_dim=72)
        assert (scripted.ran, len(boost.warnings)) == (["unfused"], 1)
