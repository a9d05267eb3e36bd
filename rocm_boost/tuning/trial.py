"""One trial: take the card, find out what the time allows, and store it."""

from __future__ import annotations

import contextlib
import dataclasses

from rocm_boost import log
from rocm_boost.hardware import devices
from rocm_boost.state import process
from rocm_boost.tuning import conditions, crashes, results, sampled, store, timer, verdict
from rocm_boost.tuning.check import Checker
from rocm_boost.tuning.conditions import OutOfTime, Postponed
from rocm_boost.tuning.contest import Contest
from rocm_boost.tuning.heat import Heat
from rocm_boost.tuning.results import STOCK, Result, Timing
from rocm_boost.tuning.trial_call import TrialCall, TrialSpec

_WORTH_A_WORD = 2.0
"""Seconds. A trial that takes longer says why the program has paused."""


def run(contest: Contest, call: TrialCall, *, is_live: bool) -> None:
    """Add to the class's stored result, or raise Postponed.

    Without `is_live`, only the layout of the call's tensors is read.
    """
    device, kept = contest.spec.device, store.current()
    # Checking a slice is quick and saves the program, so no budget or lock stops it.
    take_slice = call.slice_under_repair if contest.repaired else call.slice_if_oversized
    part = take_slice(devices.free_memory(device.index)) if contest.linear_memory else None
    spec = contest.spec
    if part is None and not (
        sampled.can_start(contest.key.site)
        if spec.is_sampled
        else conditions.time_is_left(contest.key.site)
    ):
        raise OutOfTime("this process has spent its time for trials")
    timed = spec.sample(devices.free_memory(device.index)) if spec.is_sampled else spec
    if part is None and not conditions.has_room_for(timed, copies=2):
        raise Postponed("the race would not fit in memory")
    with conditions.turn_on(device, contest.key.site) as alone:
        kept.refresh()
        before = kept.get(contest.key) or Result(contest.key)
        if not contest.is_open(before) or (part is not None and _has_stand_in(contest, before)):
            return
        if part is None and not alone:
            raise Postponed("another trial is running on this GPU")
        if alone:
            before = crashes.with_crash_noted(before)
            kept.put(before)  # `status` looks for a crash only where there is a result.
        # The holder of the card's lock would take a second process's record for a crash.
        watch = crashes.watched(before.key) if alone else contextlib.nullcontext(crashes.Witness())
        with watch as witness:
            checker = Checker(contest, before, witness)
            _find_out(contest, checker, call, part, timed, is_live=is_live)


def _find_out(
    contest: Contest,
    checker: Checker,
    call: TrialCall,
    part: TrialCall | None,
    timed: TrialSpec,
    *,
    is_live: bool,
) -> None:
    before, start, saved = checker.record, timer.clock(), 0.0
    try:
        if part is not None:
            found = _first_right(contest, checker, part, is_live=is_live)
        else:
            found = _race(contest, checker, call, timed, is_live=is_live)
        if timed.is_sampled and is_live and before.choice is None:
            # Where the stock call is very slow, a trial costs the program less than nothing.
            saved = sampled.seconds_saved(found, contest.spec, timed)
    except BaseException:
        if checker.record.dropped != before.dropped:
            _store(before.noting(*checker.record.dropped.values()), before)
        raise
    finally:
        seconds = timer.clock() - start
        conditions.spend(seconds, contest.key.site, is_sampled=timed.is_sampled, repaid=saved)
        if timed.is_sampled:
            sampled.expect(seconds - saved, checker.checking_seconds)
    found = dataclasses.replace(
        found,
        example=found.example or contest.spec.example,
        tuned=found.tuned or process.settings.tuning,
        seconds=round(before.seconds + seconds, 3),
        within_rule=contest.incumbent != STOCK,
    )
    _store(found, before)
    say = log.warning if seconds > _WORTH_A_WORD or process.settings.tuning else log.info
    once = "" if found.is_open else ", once,"
    words = (seconds, once, found.key.site, found.key.label, verdict.describe(found))
    say("spent %.1f s%s measuring %s (%s): %s", *words)


def _store(found: Result, before: Result) -> None:
    """Keep what other processes have noted meanwhile: a failed launch, or a capture."""
    kept = store.current()
    kept.refresh()
    latest = kept.get(found.key) or before
    bans = (t for candidate, t in latest.dropped.items() if candidate not in before.dropped)
    kept.put(dataclasses.replace(found.noting(*bans), unannounced=latest.unannounced))


def _race(
    contest: Contest, checker: Checker, call: TrialCall, timed: TrialSpec, *, is_live: bool
) -> Result:
    def heat() -> Heat:
        if timed.is_sampled:
            return sampled.SampledHeat(contest, checker, call, timed)
        return Heat(contest, checker, call)

    found = heat().run(is_live=is_live)
    for _ in range(verdict.MAX_NOISY_RACES if process.settings.tuning else 0):
        if found.noisy_races:  # `tune` may make each call only once.
            checker.record = dataclasses.replace(found, tuned=True)
            found = heat().run(is_live=is_live)
    return found


def _first_right(contest: Contest, checker: Checker, part: TrialCall, *, is_live: bool) -> Result:
    """The stock call would not fit, or would take very long, so any right candidate will do."""
    live = checker.live_case(part) if is_live else None
    cases = [checker.seeded_case(contest.spec, part.seeded({})), *filter(None, [live])]
    for candidate in (*contest.defenders(checker.record), *contest.challengers(checker.record)):
        if candidate in contest.linear_memory and checker.passes(candidate, cases):
            passed = Timing(candidate, results.UNTIMED, confirmed=True)
            return dataclasses.replace(checker.record.noting(passed), choice=candidate)
    if contest.repaired:  # The repair takes it in pieces.
        return dataclasses.replace(checker.record, choice=STOCK)
    raise Postponed("the stock call does not fit in memory, and nothing can replace it")


def _has_stand_in(contest: Contest, result: Result) -> bool:
    """Whether a check on a slice has nothing to add. A call that can be raced still may."""
    choice = result.standing_choice
    if choice == STOCK:
        return bool(result.ms(STOCK)) or contest.linear_memory.isdisjoint(
            contest.challengers(result)
        )
    return choice is not None and bool(result.ms(choice) or result.is_confirmed(choice))
