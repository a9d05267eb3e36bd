"""One trial: check candidates on a call's own inputs, race them, and store the answer."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from rocm_boost import log
from rocm_boost.hardware import devices
from rocm_boost.hardware.devices import Device
from rocm_boost.state import process
from rocm_boost.tuning import conditions, results, store, timer, toolchain
from rocm_boost.tuning.race import Race
from rocm_boost.tuning.results import STOCK, Candidate, Key, Result, Timing
from rocm_boost.tuning.trial_call import Runner, TrialCall

if TYPE_CHECKING:
    from torch import Tensor

MAX_CANDIDATES = 3
_COMPARISON_BYTES = 64 * 2**20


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
        preparers: Mapping[Candidate, Callable[[], Runner]],
        incumbent: Candidate,
        linear_memory: frozenset[Candidate],
        *,
        repaired: bool = False,
    ) -> None:
        """`preparers` builds the runner of STOCK and of each candidate, most promising first.

        `linear_memory` are those that need far less than an unfused stock call. With `repaired`,
        STOCK is a repair.
        """
        self.key, self._device, self._example = key, device, example
        self._preparers, self._incumbent, self._linear_memory = preparers, incumbent, linear_memory
        self._repaired = repaired
        self._record = Result(key)
        self._unrunnable: set[Candidate] = set()
        """Candidates that need a Triton that cannot start. They use up no place in the race."""
        self._is_on_record = self._is_alone = False
        self._start = 0.0

    @property
    def spares_a_repair(self) -> bool:
        """Whether it could save the memory and time of a repair, by a check on a slice."""
        return self._repaired and bool(self._linear_memory)

    def settle(self, call: TrialCall) -> Result:
        """The answer for this class: another process's, or a new one. May raise Postponed."""
        free = devices.free_memory(self._device.index)
        # Checking a slice is quick and saves the program, so no budget or lock stops it.
        take_slice = call.slice_under_repair if self._repaired else call.slice_if_oversized
        part = take_slice(free) if self._linear_memory else None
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
            return self._run(
                part or call, _with_crashes_noted(before) if alone else before, part is None
            )

    def _run(self, call: TrialCall, before: Result, timed: bool) -> Result:
        self._record, self._is_on_record, self._start = before, False, timer.clock()
        try:
            winner = self._race(call) if timed else self._first_right(call)
        except BaseException:
            if self._is_on_record:  # The process lives, so no attempt may stay on record.
                store.current().put(before.noting(*self._record.dropped.values()))
            raise
        finally:
            seconds = timer.clock() - self._start
            conditions.spend(seconds)
        result = dataclasses.replace(
            self._record,
            choice=winner,
            example=self._example,
            tuned=process.settings.tuning,
            seconds=round(seconds, 3),
        )
        store.current().put(result)
        _announce(result)
        return result

    def _race(self, call: TrialCall) -> Candidate:
        stock, reference = self._reference(call)
        runners = {STOCK: stock}
        deadline = self._start + conditions.seconds_per_trial()
        for number, candidate in enumerate(self._entrants()):
            if number and timer.clock() >= deadline:
                self._note(candidate, results.SKIPPED)
            elif runner := self._check(candidate, call, reference):
                runners[candidate] = runner
        del reference
        if len(runners) == 1:
            return STOCK

        scratch = call.on_scratch_output()
        race = Race(
            {
                candidate: functools.partial(runner, scratch)
                for candidate, runner in runners.items()
            },
            self._incumbent if self._incumbent in runners else STOCK,
            self._device,
            self._attempt,
        )
        try:
            winner = race.run(deadline)
        except Exception as error:
            if race.running != STOCK and not devices.is_out_of_memory(error):
                self._note(race.running, results.FAILED)
            raise
        for candidate in runners:
            self._note(candidate, results.TIMED, round(race.seconds(candidate) * 1e3, 4))
        return winner

    def _first_right(self, part: TrialCall) -> Candidate:
        """The stock call would not fit, or would take very long, so any right candidate will do."""
        _, reference = self._reference(part)
        for candidate in self._entrants():
            if candidate in self._linear_memory and self._check(candidate, part, reference):
                return candidate
        if self._repaired:  # The repair takes it in pieces.
            return STOCK
        raise Postponed("the stock call does not fit in memory, and nothing can replace it")

    def _entrants(self) -> Iterator[Candidate]:
        dropped = self._record.dropped
        if process.settings.tuning:  # The cause of a failure, a missing compiler say, may be gone.
            dropped = {
                candidate: t for candidate, t in dropped.items() if t.outcome != results.FAILED
            }
        places = len(self._preparers) if process.settings.tuning else MAX_CANDIDATES
        for candidate in self._preparers:
            if places and candidate != STOCK and candidate not in dropped:
                yield candidate
                places -= candidate not in self._unrunnable

    def _reference(self, call: TrialCall) -> tuple[Runner, Tensor]:
        from rocm_boost.ops import compare

        if not all(compare.is_informative(tensor) for tensor in call.inputs()):
            raise Postponed("an input is all zeros or not finite")
        try:
            stock = self._preparers[STOCK]()
            reference = self._output(stock, call)
        except Exception as error:
            if devices.is_out_of_memory(error):
                raise
            # If the input is at fault, the real call will raise the host's own error.
            raise Postponed("the stock call raised an error") from None
        if not compare.is_informative(reference):
            raise Postponed("the stock output is all zeros or not finite")
        return stock, reference

    def _check(self, candidate: Candidate, call: TrialCall, reference: Tensor) -> Runner | None:
        """Run a candidate once, and return its runner if its output agrees."""
        from rocm_boost.ops import compare

        self._attempt([candidate])
        try:
            runner = self._preparers[candidate]()
            right = compare.agrees(self._output(runner, call), reference)
        except Exception as error:
            if devices.is_out_of_memory(error):
                raise
            if toolchain.is_to_blame(error):
                self._unrunnable.add(candidate)
                self._note(candidate, results.SKIPPED)
                return None
            # A tile that is too large for a card is routine. The user may be able to mend others.
            is_routine = type(error).__name__ == "OutOfResources"
            self._drop(candidate, results.FAILED, log.summary(error), is_routine=is_routine)
            self._synchronize()  # If it has ruined the GPU's context, the others are not to blame.
            return None
        if not right:
            self._drop(candidate, results.WRONG, "its output differs", is_routine=True)
            return None
        self._note(candidate, results.UNTIMED)
        return runner

    def _drop(self, candidate: Candidate, outcome: str, cause: str, *, is_routine: bool) -> None:
        self._note(candidate, outcome)
        message = ("the trial dropped %s at %s (%s)", candidate, self.key.site, cause)
        if not is_routine:
            advice = "; `rocm-boost tune` tries it again"
            log.warn_once(("failed", candidate.patch), message[0] + advice, *message[1:])
        elif candidate == self._incumbent:  # The user was counting on the shipped rule.
            log.warn_once(("failed", candidate.patch), *message)
        else:
            log.info(*message)

    def _output(self, runner: Runner, call: TrialCall) -> Tensor:
        scratch = call.on_scratch_output()
        output: Tensor = scratch.output(runner(scratch))
        self._synchronize()  # A fault must surface while its attempt is on record.
        return output

    def _note(self, candidate: Candidate, outcome: str, ms: float | None = None) -> None:
        self._record = self._record.noting(Timing(candidate, outcome, ms))

    def _attempt(self, candidates: Sequence[Candidate]) -> None:
        """Record candidates as running before they do: any of them may take the process down."""
        if not self._is_alone:  # The holder of the card's lock would read our record as a crash.
            return
        self._is_on_record = True
        attempts = (
            Timing(candidate, results.RUNNING) for candidate in candidates if candidate != STOCK
        )
        store.current().put(self._record.noting(*attempts))

    def _synchronize(self) -> None:
        devices.synchronize(self._device.index)


def is_final(result: Result) -> bool:
    """Whether a class needs no trial. `tune` searches again where only a trial has."""
    return result.choice is not None and (result.tuned or not process.settings.tuning)


def _with_crashes_noted(result: Result) -> Result:
    """We hold the card's lock, so a candidate recorded as running took its process down."""
    return result.noting(*(Timing(candidate, results.CRASHED) for candidate in result.running))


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
