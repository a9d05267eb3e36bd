"""The timed part of a trial: race the right candidates, and try the winner across its class."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rocm_boost.hardware import devices
from rocm_boost.tuning import conditions, corners, timer, verdict
from rocm_boost.tuning.check import Case, Checker
from rocm_boost.tuning.conditions import Postponed
from rocm_boost.tuning.contest import Contest
from rocm_boost.tuning.race import Race, fewest_rounds
from rocm_boost.tuning.results import STOCK, Candidate, Result, Saving
from rocm_boost.tuning.trial_call import TrialCall, TrialSpec

_SEEDED_SECONDS = 0.1
"""How long the stock call may take on seeded inputs at other sizes than the program's."""
_SLACK = 8
"""Bounds lie an eighth beyond the call that was timed, so that another prompt stays within them."""


class Lane(NamedTuple):
    """One entry in a race: a candidate, and the index of the case that it is timed on."""

    candidate: Candidate
    case: int


class Heat:
    """Checks and races one class's candidates. All that it finds goes into the checker's record."""

    def __init__(self, contest: Contest, checker: Checker, call: TrialCall) -> None:
        self._contest, self._checker, self._call = contest, checker, call
        self._spec, self._before = contest.spec, checker.record
        self._stock_seconds = 0.0
        self._is_conclusive = True

    def run(self, *, is_live: bool) -> Result:
        deadline = timer.clock() + conditions.seconds_per_trial()
        cases = self._cases(is_live=is_live)
        entrants = self._entrants(cases, deadline)
        record = self._checker.record
        if not entrants:
            return dataclasses.replace(record, choice=STOCK)
        if verdict.is_final(record, entrants):  # No newcomer has passed its check.
            return record

        incumbent = self._contest.incumbent if self._contest.incumbent in entrants else STOCK
        others = [Lane(each, 0) for each in (STOCK, *entrants) if each != incumbent]
        race = self._race(cases, dict.fromkeys(others, Lane(incumbent, 0)))
        del cases
        earlier = Lane(self._before.standing_choice or incumbent, 0)
        while (best := verdict.winner(race, others, earlier)) and not self._bound(
            best.candidate, incumbent
        ):
            others.remove(best)
        if not best and incumbent != STOCK:
            self._bound(incumbent, STOCK)
        dropped = self._checker.record.dropped
        incumbent = STOCK if incumbent in dropped else incumbent
        seconds = {c: race.seconds(Lane(c, 0)) for c in (STOCK, *entrants) if c not in dropped}
        choice = best.candidate if best else incumbent
        spec = self._spec
        record = dataclasses.replace(self._checker.record, example=spec.example, work=spec.work)
        return verdict.after_race(
            record, choice, incumbent, seconds, is_conclusive=self._is_conclusive
        )

    def _cases(self, *, is_live: bool) -> list[Case]:
        """The first is timed. Real data goes first, since a kernel's pace can depend on it."""
        spec = self._spec
        live = self._checker.live_case(self._call) if is_live and not spec.lookalikes() else None
        if live:
            self._time_stock(live)
            spec = corners.halved_until(spec, self._is_affordable)
        elif not conditions.has_room_for(spec, copies=3):
            raise Postponed("seeded inputs would not fit in memory")
        seeded = self._checker.seeded_case(spec, self._call.seeded(spec.seeded_sizes))
        if live:
            return [live, seeded]
        self._time_stock(seeded)
        return [seeded]

    def _time_stock(self, case: Case) -> None:
        stock = functools.partial(self._checker.runner(STOCK, case), case.call.on_scratch_output())
        self._stock_seconds = timer.sample(stock, self._spec.device, 1).seconds

    def _is_affordable(self, spec: TrialSpec) -> bool:
        seconds = self._stock_seconds * spec.work / self._spec.work
        return seconds <= _SEEDED_SECONDS and conditions.has_room_for(spec, copies=3)

    def _entrants(self, cases: Sequence[Case], deadline: float) -> list[Candidate]:
        """The candidates that pass their check in the time. At least one challenger is tried."""
        checker, contest = self._checker, self._contest
        entrants = [c for c in contest.defenders(checker.record) if checker.passes(c, cases)]
        rounds = fewest_rounds(self._stock_seconds)
        for number, candidate in enumerate(contest.challengers(checker.record)):
            calls_to_come = len(cases) + 1 + rounds * (len(entrants) + 2)
            if number and timer.clock() + calls_to_come * self._stock_seconds >= deadline:
                checker.skip(candidate)
            elif checker.passes(candidate, cases):
                entrants.append(candidate)
        return entrants

    def _race(self, cases: Sequence[Case], rivals: Mapping[Lane, Lane]) -> Race[Lane]:
        checker, device = self._checker, self._spec.device
        replays = timer.Replays(device, self._stock_seconds) if self._spec.replayed else None
        scratches = {lane.case: cases[lane.case].call for lane in rivals}
        scratches = {number: call.on_scratch_output() for number, call in scratches.items()}

        def sampler(lane: Lane) -> timer.Sampler:
            runner = checker.runner(lane.candidate, cases[lane.case])
            call = functools.partial(runner, scratches[lane.case])
            checker.witness.note(lane.candidate)
            if replays:
                return replays.sampler(call)
            return functools.partial(timer.sample, call, device)

        try:
            samplers = {lane: sampler(lane) for lane in dict.fromkeys((*rivals.values(), *rivals))}
            race, limit = self._new_race(rivals)
            race.run(samplers, lambda lane: checker.witness.note(lane.candidate), limit)
        except Exception as error:
            if checker.witness.running == STOCK:
                raise
            checker.blame(checker.witness.running, error)
            raise Postponed("a candidate failed in the race") from None
        checker.witness.note(STOCK)
        self._is_conclusive &= race.is_conclusive
        return race

    def _new_race(self, rivals: Mapping[Lane, Lane]) -> tuple[Race[Lane], float]:
        """The race, and the seconds after which it ends even if the timings are noisy."""
        return Race(rivals), conditions.seconds_per_trial()

    def _bound(self, winner: Candidate, incumbent: Candidate) -> bool:
        """Try the winner at the corners of its class, and exclude the sizes where it is slower.

        False if it must not win: it is wrong there, or clearly slower on one of the spec's
        `lookalikes`, which have the same sizes and so cannot be excluded.
        """
        if winner == self._before.choice and not verdict.waiting(self._before, [winner]):
            return True
        cases: list[Case] = []
        rivals, slower, lookalikes = {}, [], self._spec.lookalikes()
        for spec in (*self._corners(), *lookalikes):
            if not self._contest.suits(spec, winner):
                slower.append(spec)
            elif case := self._corner_case(spec):
                if winner != STOCK and not self._checker.passes(winner, [case]):
                    return False
                is_there = incumbent != STOCK and self._contest.suits(spec, incumbent)
                rival = incumbent if is_there and self._checker.passes(incumbent, [case]) else STOCK
                if rival != winner:
                    rivals[Lane(winner, len(cases))] = Lane(rival, len(cases))
                    cases.append(case)
        savings = []
        if rivals:
            race = self._race(cases, rivals)
            unbounded = (lane for lane in rivals if cases[lane.case].spec in lookalikes)
            if any(verdict.is_clearly_slower(race, lane) for lane in unbounded):
                return False
            slower += [cases[lane.case].spec for lane in rivals if verdict.is_slower(race, lane)]
            savings = [
                Saving(spec.work, round((race.seconds(rival) - race.seconds(lane)) * 1e3, 4))
                for lane, rival in rivals.items()
                if rival.candidate == STOCK and (spec := cases[lane.case].spec) not in lookalikes
            ]
        self._checker.record = dataclasses.replace(self._checker.record, savings=tuple(savings))
        self._exclude(slower)
        return True

    def _corners(self) -> list[TrialSpec]:
        record = self._checker.record

        def is_in_class(spec: TrialSpec) -> bool:
            return record.covers(spec.sizes) and self._contest.is_in_class(spec)

        # A call that takes longer than we can afford fills the GPU, so its size hardly matters.
        return [
            *filter(self._is_affordable, corners.smallest(self._spec, is_in_class)),
            *corners.largest(self._spec, lambda s: is_in_class(s) and self._is_affordable(s)),
        ]

    def _corner_case(self, spec: TrialSpec) -> Case | None:
        if not conditions.has_room_for(spec, copies=3):
            return None
        call = self._call.seeded(spec.seeded_sizes)
        if call.slice_if_oversized(devices.free_memory(spec.device.index)):
            return None
        return self._checker.seeded_case(spec, call)

    def _exclude(self, slower: Sequence[TrialSpec]) -> None:
        record = self._checker.record
        smallest, largest = dict(record.smallest), dict(record.largest)
        for name, own in self._spec.sizes.items():
            for size in (spec.sizes[name] for spec in slower):
                if size < own:
                    smallest[name] = max(smallest.get(name, 0), own - own // _SLACK, size + 1)
                elif size > own:
                    largest[name] = min(largest.get(name, size), own + own // _SLACK, size - 1)
        self._checker.record = dataclasses.replace(
            record, smallest=tuple(smallest.items()), largest=tuple(largest.items())
        )
