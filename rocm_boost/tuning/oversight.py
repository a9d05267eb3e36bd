"""Checks at full size a stock call that has won on a sample.

A library can turn to a far slower kernel once a shape is large. Racing that would take minutes, so
this times two of the program's own calls, which it makes anyway.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from rocm_boost import log
from rocm_boost.state import process
from rocm_boost.tuning import conditions, results, signals, store, timer
from rocm_boost.tuning.results import STOCK, Candidate, Result, Timing
from rocm_boost.tuning.sampled import LONG_SECONDS
from rocm_boost.tuning.trial_call import Runner, TrialCall, TrialSpec

_CALLS = 2
"""The first may include the library's search for a kernel, so one slow call proves nothing."""
_MARGIN = 2.0
_UNLIMITED_BYTES = 2**62


class Oversight:
    def __init__(
        self,
        spec: TrialSpec,
        result: Result,
        runner_up: Candidate,
        prepare: Callable[[Any, Candidate], Runner],
        forget_plans: Callable[[], None],
    ) -> None:
        self._spec, self._result, self._runner_up = spec, result, runner_up
        self._prepare, self._forget_plans = prepare, forget_plans
        self._growth = spec.work / spec.sample(_UNLIMITED_BYTES).work
        self._name = (result.key, spec.example)

    @property
    def is_due(self) -> bool:
        return self._growth > 1 and process.overseen.get(self._name, 0) < _CALLS

    def run(self, call: TrialCall) -> Any:
        if not self.is_due or conditions.bad_moment():
            return call.stock()
        outputs: list[Any] = []
        seconds = self._seconds(lambda: outputs.append(call.stock()))
        expected = (self._result.ms(self._runner_up) or 0) / 1e3 * self._growth
        seen = process.overseen.get(self._name, 0) + 1
        is_slow = seconds > _MARGIN * expected
        process.overseen[self._name] = seen if is_slow else _CALLS
        if is_slow and seen == _CALLS:
            try:
                self._challenge(call, outputs[0], seconds)
            except Exception as error:
                log.debug("%s failed at full size: %s", self._runner_up, signals.our_failure(error))
        return outputs[0]

    def _challenge(self, call: TrialCall, expected: Any, stock_seconds: float) -> None:
        from rocm_boost.ops import compare

        runner = functools.partial(self._prepare(self._spec, self._runner_up), call)
        if not compare.agrees(runner(), expected):
            return
        seconds = self._seconds(runner)
        if _MARGIN * seconds < stock_seconds < LONG_SECONDS:
            stock_seconds = min(stock_seconds, self._seconds(call.stock))
        if stock_seconds > _MARGIN * seconds:
            self._hand_over()
            message = "the stock call at %s (%s) is %.1fx slower at full size; chose %s from %s"
            key, ratio = self._result.key, stock_seconds / seconds
            log.info(message, key.site, key.label, ratio, self._runner_up, self._spec.example)

    def _hand_over(self) -> None:
        """End the stock call's part of the class below this size. The runner-up gets the rest."""
        kept, key = store.current(), self._result.key
        kept.refresh()
        rest, latest = key._replace(part=key.part + 1), kept.get(key) or self._result
        if kept.get(rest) is None:
            passed = Timing(self._runner_up, results.UNTIMED, confirmed=True)
            kept.put(Result(rest, self._runner_up, (passed,), self._spec.example))
        below = tuple((name, size - 1) for name, size in self._spec.sizes.items())
        kept.put(dataclasses.replace(latest, largest=below))
        self._forget_plans()

    def _seconds(self, call: Callable[[], object]) -> float:
        return timer.sample(call, self._spec.device, 1).seconds


def runner_up(result: Result, is_usable: Callable[[Candidate], bool]) -> Candidate | None:
    """The fastest of those that lost to the stock call."""
    losers = {t.candidate: t.ms for t in result.timings if t.ms and t.candidate != STOCK}
    return min(filter(is_usable, losers), key=losers.__getitem__, default=None)
