"""The timed part of a trial whose call may take the stock code minutes, or more memory than fits.

It races a sample of the call that just fills the GPU. A program has many such classes, so each gets
a short race between a few candidates, which a later run confirms and extends.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from rocm_boost.state import process
from rocm_boost.tuning import conditions, results, timer, verdict
from rocm_boost.tuning.check import Case, Checker
from rocm_boost.tuning.contest import Contest
from rocm_boost.tuning.heat import Heat, Lane
from rocm_boost.tuning.race import Race
from rocm_boost.tuning.results import STOCK, Candidate, Result, Timing
from rocm_boost.tuning.trial_call import TrialCall, TrialSpec

_CHALLENGERS = 2
_SLOW_SECONDS = 0.02
"""A sample is sized to take a few milliseconds. A stock call this slow may not be worth racing."""
LONG_SECONDS = 0.5
"""Other work on the GPU hardly explains a timing this long, and repeating it is costly."""
_OUTCLASSED = 3.0
_RACEABLE_SECONDS = 0.1
_OVERRUN_SECONDS = 5.0
_FIRST_RACE_SECONDS, _LATER_RACE_SECONDS = 0.2, 1.5


class SampledHeat(Heat):
    def __init__(
        self, contest: Contest, checker: Checker, call: TrialCall, sample: TrialSpec
    ) -> None:
        super().__init__(contest, checker, call)
        self._sample = sample
        self._is_brief = self._before.choice is None and not process.settings.tuning

    def run(self, *, is_live: bool) -> Result:
        start = timer.clock()
        cases = self._sample_cases(is_live=is_live)
        entrants = self._few_entrants(cases, start)
        record = dataclasses.replace(self._checker.record, example=self._sample.example)
        if not entrants:
            return dataclasses.replace(record, choice=STOCK)
        if verdict.is_final(record, entrants):
            return record

        record = dataclasses.replace(record, work=self._sample.work)
        # A race makes each call a dozen times, which slow ones cannot afford.
        is_slow = self._stock_seconds > _SLOW_SECONDS
        seconds = {STOCK: self._stock_seconds}
        seconds |= {each: self._seconds(each, cases[0]) for each in entrants if is_slow}
        fastest = min(seconds, key=seconds.__getitem__)
        racers = [
            each
            for each in (STOCK, *entrants)
            if not is_slow or seconds[each] < min(_OUTCLASSED * seconds[fastest], _RACEABLE_SECONDS)
        ]
        if len(racers) < 2:
            choice = fastest if seconds[fastest] * verdict.MARGIN < seconds[STOCK] else STOCK
            is_clear = sum(time < _OUTCLASSED * seconds[fastest] for time in seconds.values()) == 1
            return verdict.after_race(record, choice, STOCK, seconds, is_conclusive=is_clear)

        first, *others = (Lane(each, 0) for each in racers)
        race = self._race(cases, dict.fromkeys(others, first))
        earlier = Lane(self._before.standing_choice or first.candidate, 0)
        choice = (verdict.winner(race, others, earlier) or first).candidate
        seconds |= {lane.candidate: race.seconds(lane) for lane in (first, *others)}
        found = verdict.after_race(
            record, choice, first.candidate, seconds, is_conclusive=self._is_conclusive
        )
        if self._is_brief:  # It was too short to outlast a burst of other work.
            unconfirmed = (Timing(c, results.TIMED, found.ms(c)) for c in seconds)
            return dataclasses.replace(found.noting(*unconfirmed), noisy_races=0)
        return found

    def _sample_cases(self, *, is_live: bool) -> list[Case]:
        """The first is timed."""
        checker, sample = self._checker, self._sample
        live = (
            checker.live_case(self._call.cropped(sample.seeded_sizes), sample) if is_live else None
        )
        call = self._call.seeded(sample.seeded_sizes)
        start = timer.clock()
        seeded = checker.seeded_case(sample, call)
        self._stock_seconds = timer.clock() - start
        # A library's first call of a shape also searches for a kernel.
        if not live or self._stock_seconds < LONG_SECONDS:
            self._stock_seconds = self._seconds(STOCK, seeded)
        return [seeded, *filter(None, [live])]

    def _few_entrants(self, cases: Sequence[Case], start: float) -> list[Candidate]:
        checker, contest = self._checker, self._contest
        entrants = [c for c in contest.defenders(checker.record) if checker.passes(c, cases)]
        newcomers = 0
        for number, candidate in enumerate(contest.challengers(checker.record)):
            spent = timer.clock() - start
            has_time = spent < conditions.seconds_per_trial() and conditions.time_is_left(
                contest.key.site, is_sampled=True, beyond=spent
            )
            has_room = newcomers < _CHALLENGERS or process.settings.tuning
            if number and not (has_time and has_room):
                checker.skip(candidate)
            elif checker.passes(candidate, cases):
                entrants.append(candidate)
                newcomers += 1
        return entrants

    def _seconds(self, candidate: Candidate, case: Case) -> float:
        runner = self._checker.runner(candidate, case)
        self._checker.witness.note(candidate)
        first = timer.sample(lambda: runner(case.call), self._spec.device, 1).seconds
        if first < LONG_SECONDS:
            first = min(
                first, timer.sample(lambda: runner(case.call), self._spec.device, 1).seconds
            )
        self._checker.witness.note(STOCK)
        return first

    def _new_race(self, rivals: Mapping[Lane, Lane]) -> tuple[Race[Lane], float]:
        # The real call has the same Python, beside more work on the GPU.
        race = Race(rivals, is_brief=self._is_brief, growth=self._spec.work / self._sample.work)
        if process.settings.tuning:
            return race, conditions.seconds_per_trial()
        return race, _FIRST_RACE_SECONDS if self._is_brief else _LATER_RACE_SECONDS


def can_start(site: str) -> bool:
    """A library's search for a kernel cannot be cut short, so there must be time for another."""
    return conditions.time_is_left(site, is_sampled=True, beyond=process.next_sample_seconds)


def expect(seconds: float, compiling: float) -> None:
    """Note what a trial cost. The next may overrun the limit a little, if it too must compile."""
    process.next_sample_seconds = max(seconds - min(compiling, _OVERRUN_SECONDS), 0)


def seconds_saved(result: Result, spec: TrialSpec, sample: TrialSpec) -> float:
    """What the choice saves on the one call that set its trial off, going by the sample."""
    stock, chosen = result.ms(STOCK), result.ms(result.choice)
    return max(stock - chosen, 0) / 1e3 * spec.work / sample.work if stock and chosen else 0.0
