"""One trial: check candidates on a call's own inputs, race them, and store the answer."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from rocm_boost import log, settings
from rocm_boost.hardware import devices
from rocm_boost.hardware.devices import Device
from rocm_boost.tuning import conditions, results, store, toolchain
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

    def slice_under_repair(self, free_bytes: int) -> Call | None:
        """The same, if the repair costs too much to race."""


Runner = Callable[[Any], Any]


class Postponed(Exception):
    """No trial on this call, but a later one may do."""


class OutOfTime(Postponed):
    """No trial in this process, but a later one may do."""


class Trial:
    def __init__(
        self,
        key: Key,
        device: Device,
        example: str,
        ways: Mapping[Way, Callable[[], Runner]],
        incumbent: Way,
        lean: frozenset[Way],
        *,
        repaired: bool = False,
    ) -> None:
        """`ways` builds the runner of STOCK and of each candidate, most promising first.

        `lean` are those that need far less memory than an unfused stock call. With `repaired`,
        STOCK is a repair.
        """
        self.key, self._device, self._example = key, device, example
        self._ways, self._incumbent, self._lean = ways, incumbent, lean
        self._repaired = repaired
        self._record = Result(key)
        self._unrunnable: set[Way] = set()
        """Candidates that need a Triton that cannot start. They use up no place in the race."""
        self._is_on_record = self._is_alone = False
        self._start = 0.0

    @property
    def spares_a_repair(self) -> bool:
        """Whether it could save the memory and time of a repair, by a check on a slice."""
        return self._repaired and bool(self._lean)

    def settle(self, call: Call) -> Result:
        """The answer for this class: another process's, or a new one. May raise Postponed."""
        free = devices.free_memory(self._device.index)
        # Checking a slice is quick and saves the program, so no budget or lock stops it.
        take_slice = call.slice_under_repair if self._repaired else call.slice_if_oversized
        part = take_slice(free) if self._lean else None
        if part is None and not conditions.time_is_left():
            raise OutOfTime("this process has spent its time for trials")
        if part is None and call.race_bytes() + _COMPARISON_BYTES > free:
            raise Postponed("the race would not fit in memory")
        with conditions.sole_use(self._device) as alone:
            store.current().refresh()
            before = store.current().get(self.key) or Result(self.key)
            if is_final(before):
                return before
            if part is None and not alone:
                raise Postponed("another trial is running on this GPU")
            self._is_alone = alone
            return self._run(part or call, _abandoned(before) if alone else before, part is None)

    def _run(self, call: Call, before: Result, timed: bool) -> Result:
        self._record, self._is_on_record, self._start = before, False, conditions.clock()
        try:
            winner = self._race(call) if timed else self._first_right(call)
        except BaseException:
            if self._is_on_record:  # The process lives, so no attempt may stay on record.
                store.current().put(before.noting(*self._record.dropped.values()))
            raise
        finally:
            seconds = conditions.clock() - self._start
            conditions.spend(seconds)
        result = dataclasses.replace(
            self._record,
            choice=winner,
            example=self._example,
            tuned=settings.current.tuning,
            seconds=round(seconds, 3),
        )
        store.current().put(result)
        _announce(result)
        return result

    def _race(self, call: Call) -> Way:
        stock, reference = self._reference(call)
        runners = {STOCK: stock}
        deadline = self._start + conditions.seconds_per_trial()
        for number, way in enumerate(self._candidates()):
            if number and conditions.clock() >= deadline:
                self._note(way, results.SKIPPED)
            elif runner := self._check(way, call, reference):
                runners[way] = runner
        del reference
        if len(runners) == 1:
            return STOCK

        rehearsal = call.rehearsal()
        race = Race(
            {way: functools.partial(runner, rehearsal) for way, runner in runners.items()},
            self._incumbent if self._incumbent in runners else STOCK,
            conditions.clock,
            self._synchronize,
            self._attempt,
        )
        try:
            winner = race.run(deadline)
        except Exception as error:
            if race.running != STOCK and not devices.is_out_of_memory(error):
                self._note(race.running, results.FAILED)
            raise
        for way in runners:
            self._note(way, results.TIMED, round(race.seconds(way) * 1e3, 4))
        return winner

    def _first_right(self, part: Call) -> Way:
        """The stock call would not fit, or would take very long, so any right candidate will do."""
        _, reference = self._reference(part)
        for way in self._candidates():
            if way in self._lean and self._check(way, part, reference):
                return way
        if self._repaired:  # The repair takes it in pieces.
            return STOCK
        raise Postponed("the stock call does not fit in memory, and nothing can replace it")

    def _candidates(self) -> Iterator[Way]:
        dropped = self._record.dropped
        if settings.current.tuning:  # The cause of a failure, a missing compiler say, may be gone.
            dropped = {way: t for way, t in dropped.items() if t.outcome != results.FAILED}
        places = len(self._ways) if settings.current.tuning else MAX_CANDIDATES
        for way in self._ways:
            if places and way != STOCK and way not in dropped:
                yield way
                places -= way not in self._unrunnable

    def _reference(self, call: Call) -> tuple[Runner, Tensor]:
        from rocm_boost.ops import compare

        if not all(compare.is_informative(tensor) for tensor in call.inputs()):
            raise Postponed("an input is all zeros or not finite")
        try:
            stock = self._ways[STOCK]()
            reference = self._output(stock, call)
        except Exception as error:
            if devices.is_out_of_memory(error):
                raise
            # If the input is at fault, the real call will raise the host's own error.
            raise Postponed("the stock call raised an error") from None
        if not compare.is_informative(reference):
            raise Postponed("the stock output is all zeros or not finite")
        return stock, reference

    def _check(self, way: Way, call: Call, reference: Tensor) -> Runner | None:
        """Run a candidate once, and return its runner if its output agrees."""
        from rocm_boost.ops import compare

        self._attempt([way])
        try:
            runner = self._ways[way]()
            right = compare.agrees(self._output(runner, call), reference)
        except Exception as error:
            if devices.is_out_of_memory(error):
                raise
            if toolchain.is_to_blame(error):
                self._unrunnable.add(way)
                self._note(way, results.SKIPPED)
                return None
            self._drop(way, results.FAILED, log.summary(error))
            self._synchronize()  # If it has ruined the GPU's context, the others are not to blame.
            return None
        if not right:
            self._drop(way, results.WRONG, "its output differs")
            return None
        self._note(way, results.UNTIMED)
        return runner

    def _drop(self, way: Way, outcome: str, cause: str) -> None:
        self._note(way, outcome)
        message = ("the trial dropped %s at %s (%s)", way, self.key.site, cause)
        # A tile that is too large for a card is routine. Other errors may be the user's to mend.
        if outcome == results.FAILED and not cause.startswith("OutOfResources"):
            advice = "; `rocm-boost tune` tries it again"
            log.warn_once(("failed", way.patch), message[0] + advice, *message[1:])
        elif way == self._incumbent:  # The user was counting on the shipped rule.
            log.warn_once(("failed", way.patch), *message)
        else:
            log.info(*message)

    def _output(self, runner: Runner, call: Call) -> Tensor:
        rehearsal = call.rehearsal()
        output = rehearsal.output(runner(rehearsal))
        self._synchronize()  # A fault must surface while its attempt is on record.
        return output

    def _note(self, way: Way, outcome: str, ms: float | None = None) -> None:
        self._record = self._record.noting(Timing(way, outcome, ms))

    def _attempt(self, ways: Sequence[Way]) -> None:
        """Put ways on record before they run: any of them may take the process down."""
        if not self._is_alone:  # Whoever holds the card's lock would take us for dead.
            return
        self._is_on_record = True
        attempts = (Timing(way, results.RUNNING) for way in ways if way != STOCK)
        store.current().put(self._record.noting(*attempts))

    def _synchronize(self) -> None:
        devices.synchronize(self._device.index)


def is_final(result: Result) -> bool:
    """Whether a class needs no trial. `tune` searches again where only a trial has."""
    return result.choice is not None and (result.tuned or not settings.current.tuning)


def _abandoned(result: Result) -> Result:
    """We hold the card's lock, so whoever left an attempt on record has died."""
    return result.noting(*(Timing(way, results.CRASHED) for way in result.running))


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
