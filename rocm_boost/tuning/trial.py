"""One trial: check candidates on a call's own inputs, race them, and store the answer."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from rocm_boost import log, settings
from rocm_boost.hardware import devices
from rocm_boost.hardware.devices import Device
from rocm_boost.tuning import conditions, results, store
from rocm_boost.tuning.race import Race
from rocm_boost.tuning.results import STOCK, Key, Result, Timing, Way

if TYPE_CHECKING:
    from torch import Tensor

MAX_CANDIDATES = 3
_COMPARISON_BYTES = 64 * 2**20


class Call(Protocol):
    """One intercepted call. Each route has its own kind."""

    def stock(self) -> Any:
        """Make the call as the host would have."""

    def inputs(self) -> Sequence[Tensor]:
        """The tensors whose values decide whether a comparison means anything."""

    def rehearsal(self) -> Call:
        """The same call, writing nowhere that the program can see."""

    def output(self, returned: Any) -> Tensor:
        """The tensor that running this call produced."""

    def race_bytes(self) -> int:
        """The memory that a race takes beyond what the stock call needs anyway."""

    def slice_if_oversized(self, free_bytes: int) -> Call | None:
        """Part of the call to check candidates on, if the stock call cannot fit in memory."""


Runner = Callable[[Any], Any]


class Postponed(Exception):
    """No trial on this call, but a later one may do."""


class Trial:
    def __init__(
        self,
        key: Key,
        device: Device,
        example: str,
        ways: Mapping[Way, Callable[[], Runner]],
        incumbent: Way,
        lean: frozenset[Way],
    ) -> None:
        """`ways` builds the runner of STOCK and of each candidate, most promising first.

        `lean` are those that need far less memory than an unfused stock call.
        """
        self.key, self._device, self._example = key, device, example
        self._ways, self._incumbent, self._lean = ways, incumbent, lean
        self._record = Result(key)
        self._start = 0.0

    def settle(self, call: Call) -> Result:
        """The answer for this class: another process's, or a new one. May raise Postponed."""
        with conditions.sole_use(self._device) as alone:
            kept = store.current()
            kept.refresh()
            before = kept.get(self.key) or Result(self.key)
            if is_final(before):
                return before
            self._record = before = _abandoned(before) if alone else before
            self._start = conditions.clock()
            try:
                self._record = self._measure(call, alone)
            except BaseException:
                # Nothing took the process down, so no attempt may stay on record.
                if self._record is not before:
                    kept.put(before.noting(*self._record.dropped.values()))
                raise
            finally:
                seconds = conditions.clock() - self._start
                conditions.spend(seconds)
            result = dataclasses.replace(
                self._record,
                example=self._example,
                tuned=settings.current.tuning,
                seconds=round(seconds, 3),
            )
            kept.put(result)
            _announce(result)
            return result

    def _measure(self, call: Call, alone: bool) -> Result:
        from rocm_boost.ops import compare

        free = devices.free_memory(self._device.index)
        if self._lean and (part := call.slice_if_oversized(free)) is not None:
            return self._check_untimed(part, alone)
        if not alone:
            raise Postponed("another trial is running on this GPU")
        if not conditions.time_is_left():
            raise Postponed("this process has spent its time for trials")
        if call.race_bytes() + _COMPARISON_BYTES > free:
            raise Postponed("the race would not fit in memory")
        if not all(compare.is_informative(tensor) for tensor in call.inputs()):
            raise Postponed("an input is all zeros or not finite")

        runners = self._check(call, self._candidates(), stop_at_first=False)
        if len(runners) == 1:
            return dataclasses.replace(self._record.noting(_skip(STOCK)), choice=STOCK)
        self._attempt(*(way for way in runners if way != STOCK))
        rehearsal = call.rehearsal()
        race = Race(
            {way: functools.partial(runner, rehearsal) for way, runner in runners.items()},
            self._incumbent if self._incumbent in runners else STOCK,
            conditions.clock,
            self._synchronize,
        )
        winner = race.run(self._start + conditions.seconds_per_trial())
        timed = (Timing(way, results.TIMED, round(race.seconds(way) * 1e3, 4)) for way in runners)
        return dataclasses.replace(self._record.noting(*timed), choice=winner)

    def _check_untimed(self, part: Call, alone: bool) -> Result:
        """The stock call would run out of memory, so any candidate that is right will do."""
        candidates = [way for way in self._candidates() if way in self._lean]
        runners = self._check(part, candidates, stop_at_first=True, on_record=alone)
        winner = list(runners)[-1]
        if winner == STOCK:
            raise Postponed("the stock call does not fit in memory, and nothing can replace it")
        record = self._record.noting(Timing(winner, results.UNTIMED), _skip(STOCK))
        return dataclasses.replace(record, choice=winner)

    def _candidates(self) -> list[Way]:
        ways = [way for way in self._ways if way != STOCK and way not in self._record.dropped]
        return ways if settings.current.tuning else ways[:MAX_CANDIDATES]

    def _check(
        self, call: Call, candidates: list[Way], *, stop_at_first: bool, on_record: bool = True
    ) -> dict[Way, Runner]:
        """Run each candidate once, and return the runners of STOCK and of those that agree."""
        from rocm_boost.ops import compare

        runners = {STOCK: self._ways[STOCK]()}
        try:
            reference = self._output(runners[STOCK], call)
        except Exception as error:
            if devices.is_out_of_memory(error):
                raise
            # If the input is at fault, the real call will raise the host's own error.
            raise Postponed("the stock call raised an error") from None
        # Without a choice between ways, even zeros are better served than by an error.
        if not stop_at_first and not compare.is_informative(reference):
            raise Postponed("the stock output is all zeros or not finite")
        for number, way in enumerate(candidates):
            out_of_time = conditions.clock() - self._start >= conditions.seconds_per_trial()
            if (len(runners) > 1) if stop_at_first else (number and out_of_time):
                self._record = self._record.noting(_skip(way))
                continue
            if on_record:
                self._attempt(way)
            try:
                runner = self._ways[way]()
                right = compare.agrees(self._output(runner, call), reference)
                outcome = results.SKIPPED if right else results.WRONG
            except Exception as error:
                if devices.is_out_of_memory(error):
                    raise
                log.info("trial: %s failed at %s: %s", way, self.key.site, log.summary(error))
                outcome = results.FAILED
            self._record = self._record.noting(Timing(way, outcome))
            if outcome not in results.DROPPED:
                runners[way] = runner
        return runners

    def _output(self, runner: Runner, call: Call) -> Tensor:
        rehearsal = call.rehearsal()
        output = rehearsal.output(runner(rehearsal))
        self._synchronize()  # A fault must surface while its attempt is on record.
        return output

    def _attempt(self, *ways: Way) -> None:
        """Put ways on record before they run: any of them may take the process down."""
        self._record = self._record.noting(*(Timing(way, results.RUNNING) for way in ways))
        store.current().put(self._record)

    def _synchronize(self) -> None:
        devices.synchronize(self._device.index)


def is_final(result: Result) -> bool:
    """Whether a class needs no trial. `tune` searches again where only a trial has."""
    return result.choice is not None and (result.tuned or not settings.current.tuning)


def _skip(way: Way) -> Timing:
    return Timing(way, results.SKIPPED)


def _abandoned(result: Result) -> Result:
    """We hold the card's lock, so whoever left an attempt on record has died."""
    running = (timing.way for timing in result.timings if timing.outcome == results.RUNNING)
    return result.noting(*(Timing(way, results.CRASHED) for way in running))


def describe(result: Result) -> str:
    """The outcome in a few words."""
    before, after = result.ms(STOCK), result.ms(result.choice)
    if result.choice == STOCK:
        return "nothing beat the stock call"
    if before and after:
        return f"chose {result.choice}, {before / after:.2f}x the stock speed"
    return f"chose {result.choice}, untimed"


def _announce(result: Result) -> None:
    say = log.warning if result.seconds > 1 or result.tuned else log.info
    say(
        "spent %.1f s, once, measuring %s (%s, %s): %s",
        result.seconds,
        *result.key[1:],
        describe(result),
    )
