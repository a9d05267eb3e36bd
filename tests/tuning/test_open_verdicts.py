"""A result holds only against those who raced, and only once noise is ruled out."""

import dataclasses
import itertools

import pytest
import torch

import rocm_boost
from rocm_boost.ops import tiles
from rocm_boost.patches import attention_kernel
from rocm_boost.tuning import conditions, files, store
from rocm_boost.tuning.results import STOCK, Candidate, Timing
from tests.rig.boost import boosted

NEW_TILE = tiles.AttentionTile(32, 16, 2, 1)


def run(scripted, **variables):
    """One call in a new process. Returns whether it had a trial."""
    with boosted(**variables):
        scripted.assert_right(scripted.call())
    return len(scripted.ran) > 1


def release_a_faster_tile(scripted, monkeypatch):
    known, kernel = attention_kernel.attention_tiles, scripted.kernel
    monkeypatch.setattr(
        attention_kernel, "attention_tiles", lambda *a, **k: (*known(*a, **k), NEW_TILE)
    )
    launched = []

    def with_new_tile(*args, tile, **options):
        launched.append(tile)
        scripted.enqueue(0 if tile == NEW_TILE else 1e-2)
        return kernel(*args, **options)

    scripted.kernel, scripted.seconds["kernel"] = with_new_tile, 2e-3
    return launched


@pytest.mark.parametrize("tuning", ["", "1"])
def test_a_later_releases_candidate_races_a_stored_no(scripted, monkeypatch, tuning):
    assert run(scripted, tuning=tuning)
    assert (scripted.choice(), run(scripted, tuning=tuning)) == ("stock", False)
    launched = release_a_faster_tile(scripted, monkeypatch)
    assert run(scripted, tuning=tuning)
    assert dict(scripted.stored()[0].choice.parameters) == NEW_TILE._asdict()
    assert (set(launched), set(scripted.ran)) == ({NEW_TILE}, {"stock", "kernel"})
    assert not run(scripted, tuning=tuning)


def test_a_new_candidate_also_reaches_a_user_who_keeps_a_kill_switch(scripted, monkeypatch):
    run(scripted)
    assert not run(scripted, disable="chunking")
    release_a_faster_tile(scripted, monkeypatch)
    assert run(scripted, disable="chunking")
    assert not run(scripted, disable="chunking")
    assert scripted.ran == ["kernel"]


def test_every_candidate_of_every_patch_gets_its_turn(scripted):
    with boosted():
        scripted.call(tokens=1100)
    (result,) = scripted.stored()
    raced = [timing.candidate.patch for timing in result.timings if timing.ms]
    assert sorted(raced) == [*["attention-kernel"] * 4, *["chunking"] * 3, "kv-layout", "stock"]


@pytest.mark.parametrize("later", ["call", "run"])
def test_after_a_long_compilation_a_later_call_or_run_goes_on(scripted, later):
    scripted.seconds["kernel"] = itertools.chain([11.0], itertools.repeat(1e-2)).__next__
    scripted.seconds["chunking"] = 1e-2 / 3
    with boosted() as boost:
        scripted.call()
        (line,) = boost.warnings
        assert "a later call or run goes on with 6 more" in line
        assert "once" not in line
        assert rocm_boost.status()["measured"]["results"][0]["final"] is False
        scripted.call()
        assert (scripted.ran, scripted.choice()) == (["stock"], "stock")
        if later == "call":
            scripted.rest()
            scripted.call()
    assert run(scripted) == (later == "run")
    assert scripted.choice() == "chunking"
    with boosted():
        assert rocm_boost.status()["measured"]["results"][0]["final"] is True


def test_a_slow_call_takes_its_candidates_a_few_at_a_time(scripted):
    scripted.seconds = dict.fromkeys(scripted.seconds, 0.5) | {"kv-layout": 0.25}
    scripted.pace = lambda _, queries, keys: queries * keys / 600**2
    trials = 0
    while trials < 6 and run(scripted):
        trials += 1
        assert scripted.stored()[0].seconds < 13 * trials
    assert (1 < trials < 6, scripted.choice()) == (True, "kv-layout")


def with_bursts(seconds):
    return itertools.cycle([seconds, seconds, seconds, 3 * seconds, 2 * seconds]).__next__


def test_a_verdict_from_a_noisy_moment_applies_and_is_confirmed_later(scripted):
    scripted.seconds |= {"stock": with_bursts(1e-2), "chunking": with_bursts(5e-3)}
    with boosted(log="info", disable="attention-kernel") as boost:
        scripted.call()
        assert "will confirm" in " ".join(record.getMessage() for record in boost.records)
        scripted.call()
        assert (scripted.ran, scripted.stored()[0].is_open) == (["chunking"], True)
    assert [run(scripted, disable="attention-kernel") for _ in range(2)] == [True, False]
    assert scripted.choice() == "chunking"


def test_a_quiet_race_overturns_a_noisy_one(scripted):
    scripted.seconds["stock"] = with_bursts(2e-2)
    run(scripted)
    assert scripted.choice() != "stock"
    scripted.seconds["stock"] = 8e-3
    assert [run(scripted) for _ in range(2)] == [True, False]
    assert scripted.choice() == "stock"


def test_races_that_never_agree_end_with_the_incumbent(scripted):
    for number in range(5):
        scripted.seconds["stock"] = with_bursts(5e-3 if number % 2 else 2e-2)
        assert run(scripted, disable="attention-kernel,kv-layout")
    assert (scripted.choice(), run(scripted, disable="attention-kernel,kv-layout")) == ("stock", 0)


def test_tune_confirms_at_once(scripted):
    scripted.seconds["stock"] = with_bursts(2e-2)
    run(scripted, tuning="1")
    assert not scripted.stored()[0].is_open


def test_with_trials_disabled_an_open_verdict_stays_as_it_is(scripted):
    scripted.seconds |= {"stock": with_bursts(2e-2), "kernel": 5e-3}
    run(scripted)
    before, outputs = scripted.stored(), []
    for _ in range(2):
        with boosted(disable="trial"):
            outputs.append(scripted.call())
            scripted.rest()
            scripted.machine.capturing = True
            outputs.append(scripted.call())
            scripted.machine.capturing = False
            assert scripted.ran == ["kernel"]
    assert (before[0].is_open, scripted.stored()) == (True, before)
    assert all(torch.equal(output, outputs[0]) for output in outputs)


def test_a_rank_past_its_time_takes_up_a_siblings_result(scripted, boost_home):
    scripted.seconds["kernel"] = 5e-3
    run(scripted)
    siblings = store.Store(boost_home)
    (result,) = siblings.load().values()
    siblings.file_of(result.key.stack).unlink()
    with boosted(set="trial.total_seconds=0"):
        scripted.call()
        assert scripted.ran == ["stock"]
        siblings.update([result])
        scripted.rest()
        scripted.call()
        assert scripted.ran == ["kernel"]


def test_a_winner_that_an_earlier_release_let_through_is_checked_again(scripted, boost_home):
    scripted.seconds["kernel"] = 5e-3
    run(scripted)
    (result,) = scripted.stored()
    timings = tuple(dataclasses.replace(timing, confirmed=False) for timing in result.timings)
    store.Store(boost_home).update([dataclasses.replace(result, timings=timings)])
    scripted.faults["kernel"] = torch.zeros_like
    assert run(scripted)
    assert scripted.stored()[0].choice == STOCK


def test_tune_lifts_the_ban_on_a_candidate_whose_error_has_gone(scripted):
    scripted.seconds["kv-layout"], scripted.faults["kv-layout"] = 2e-3, lambda _: 1 / 0
    run(scripted)
    assert scripted.outcomes()["kv-layout"] == "failed"
    scripted.faults.clear()
    run(scripted, tuning="1")
    assert (run(scripted), scripted.ran) == (False, ["kv-layout"])


def test_a_trial_keeps_what_another_process_noted_meanwhile(scripted, boost_home):
    ban = Timing(Candidate("kv-layout"), "failed")

    def elsewhere(output):
        (result,) = scripted.stored()
        store.Store(boost_home).update([dataclasses.replace(result.noting(ban), unannounced=True)])
        del scripted.faults["kernel"]
        return output

    scripted.faults["kernel"] = elsewhere
    run(scripted)
    (result,) = scripted.stored()
    assert (result.unannounced, list(result.dropped.values())) == (True, [ban])


def test_an_open_class_reads_no_file_while_no_trial_may_run(scripted, monkeypatch):
    run(scripted, set="trial.seconds=0")
    assert scripted.stored()[0].is_open
    with boosted(), conditions.paused("for good"):
        scripted.call()
        monkeypatch.setattr(files, "read_bytes", pytest.fail)
        scripted.assert_right(scripted.call())
