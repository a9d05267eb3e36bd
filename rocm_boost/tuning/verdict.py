"""What a race means for a shape class: who is chosen, and whether that is final."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable

from rocm_boost.tuning import conditions, results
from rocm_boost.tuning.race import Lane, Race
from rocm_boost.tuning.results import STOCK, Candidate, Result, Timing

MARGIN = 1.05
"""How much faster than the incumbent a challenger must be."""
_TIE = 1.02
"""Speeds within this ratio count as equal."""
_CLEAR_LOSS = 1.1
"""A winner that is slower on one of a spec's `lookalikes` loses its whole class, so there it must
be slower by this much."""
_MAX_ADDED_PYTHON = 0.05
"""The most Python that a winner may add, as a share of the incumbent's time. A program whose GPU
waits for Python would be slower by that much, however fast the kernel is."""
MAX_NOISY_RACES = 5


def winner(race: Race[Lane], challengers: Iterable[Lane], earlier: Lane) -> Lane | None:
    """The challenger that has beaten the incumbent. An earlier winner keeps its place in a tie."""
    speeds = {
        each: race.speed(each)
        for each in challengers
        if race.added_python(each) <= _MAX_ADDED_PYTHON
    }
    best = max(speeds, key=speeds.__getitem__, default=None)
    if best is None:
        return None
    if earlier in speeds and speeds[earlier] > max(_TIE, speeds[best] / MARGIN):
        return earlier
    return best if speeds[best] > MARGIN else None


def is_slower(race: Race[Lane], challenger: Lane) -> bool:
    return race.speed(challenger) * _TIE < 1 or race.added_python(challenger) > _MAX_ADDED_PYTHON


def is_clearly_slower(race: Race[Lane], challenger: Lane) -> bool:
    is_slow = race.speed(challenger) * _CLEAR_LOSS < 1
    return is_slow or race.added_python(challenger) > _MAX_ADDED_PYTHON


def after_race(
    before: Result,
    choice: Candidate,
    incumbent: Candidate,
    seconds: dict[Candidate, float],
    *,
    is_conclusive: bool,
) -> Result:
    """A conclusive race confirms itself. A noisy one confirms the one before it, if they agree."""
    timed_before = {t.candidate for t in before.timings if t.outcome == results.TIMED}
    agrees, is_last = choice == before.choice, before.noisy_races + 1 >= MAX_NOISY_RACES
    confirmed = timed_before if agrees else set()
    if is_conclusive or is_last:
        confirmed = set(seconds)
    if is_last and not (is_conclusive or agrees):
        choice = incumbent  # The GPU is never quiet, and no gain stands out from the noise.
    timings = (
        Timing(each, results.TIMED, round(time * 1e3, 4), each in confirmed)
        for each, time in seconds.items()
    )
    noisy_races = 0 if confirmed >= seconds.keys() else before.noisy_races + 1
    return dataclasses.replace(before.noting(*timings), choice=choice, noisy_races=noisy_races)


def waiting(result: Result, candidates: Collection[Candidate]) -> list[Candidate]:
    """The candidates that have neither been dropped nor run a confirmed race."""
    dropped = result.dropped
    raced = {t.candidate for t in result.timings if t.outcome == results.TIMED and t.confirmed}
    # If the winner has failed, those that lost to it may still beat the incumbent.
    settled = raced if result.standing_choice else set()
    return [each for each in candidates if each not in dropped and each not in settled]


def is_final(result: Result | None, candidates: Collection[Candidate]) -> bool:
    if result is None or result.standing_choice is None or conditions.is_search(result):
        return False
    return not waiting(result, candidates)


def describe(result: Result) -> str:
    """The outcome in a few words."""
    before, after = result.ms(STOCK), result.ms(result.choice)
    skipped = sum(timing.outcome == results.SKIPPED for timing in result.timings)
    if result.choice == STOCK:
        words = (
            "nothing has beaten the stock call yet" if skipped else "nothing beat the stock call"
        )
    elif before and after:
        words = f"chose {result.choice}, {before / after:.2f}x the stock speed"
    else:
        words = f"chose {result.choice}, untimed"
    if skipped:
        words += f"; a later call or run goes on with {skipped} more"
    if result.noisy_races:
        words += "; the timings were noisy, so a later call or run will confirm that"
    return words
