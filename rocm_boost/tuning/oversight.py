"""Checks at full size a choice that was made on a sample.

A library can turn to a far slower kernel once a shape is large, whether the stock call or a
candidate calls it. Racing that would take minutes. So this adds no call: it times the program's
own, and has the runner-up make one of them if the choice seems slow.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from rocm_boost import log
from rocm_boost.state import process
from rocm_boost.tuning import conditions, results, store, timer
from rocm_boost.tuning.results import Candidate, Result, Timing
from rocm_boost.tuning.sampled import LONG_SECONDS
from rocm_boost.tuning.trial_call import Runner, TrialCall, TrialSpec

_MARGIN = 2.0
_SEARCH_SECONDS = 2.0
"""What a first call may lose to the library's search for a kernel, and still get a second."""
_UNLIMITED_BYTES = 2**62


class Oversight:
    def __init__(
        self,
        spec: TrialSpec,
        result: Result,
        runners: dict[Candidate, Runner],
        forget_plans: Callable[[], None],
    ) -> None:
        """`runners` has the choice, and then the runner-up."""
        self._spec, self._result, self._forget_plans = spec, result, forget_plans
        self._runners, (self._choice, self._rival) = runners, runners
        self._growth = spec.work / spec.sample(_UNLIMITED_BYTES).work
        self._ours, self._theirs = process.overseen.setdefault((result.key, spec.example), ([], []))

    def turn(self) -> Candidate | None:
        """Who makes the next call, under the clock. None once there is nothing more to learn."""
        ours, theirs = self._ours, self._theirs
        expected = (self._result.ms(self._rival) or 0) / 1e3 * self._growth
        if self._growth <= 1 or (ours and min(ours) <= _MARGIN * expected):
            return None
        if len(ours) < 2:  # The first may include a search or a compilation.
            return self._choice
        if theirs and _MARGIN * min(theirs) < min(ours):
            # Other work on the GPU could have slowed two short calls.
            return self._choice if len(ours) < 3 and min(ours) < LONG_SECONDS else None
        is_due = not theirs or (len(theirs) == 1 and theirs[0] < min(ours) + _SEARCH_SECONDS)
        return self._rival if is_due else None

    def run(self, call: TrialCall) -> Any:
        way = self.turn()
        if way is None or conditions.bad_moment():
            return self._runners[self._choice](call)
        times, device = self._ours if way == self._choice else self._theirs, self._spec.device
        timer.wait_for(device)
        times.append(float("inf"))  # In case it raises.
        start = timer.clock()
        output = self._runners[way](call)
        timer.wait_for(device)
        times[-1] = timer.clock() - start
        if self._theirs and self.turn() is None:
            self._split_the_class()
        return output

    def _split_the_class(self) -> None:
        """This size and all above become a part of their own, which no sample can overrule."""
        seconds = {self._choice: min(self._ours), self._rival: min(self._theirs)}
        has_lost = _MARGIN * seconds[self._rival] < seconds[self._choice]
        winner = self._rival if has_lost else self._choice
        kept, key = store.current(), self._result.key
        kept.refresh()
        rest = kept.get(key._replace(part=key.part + 1))
        if rest is None:
            timings = tuple(
                Timing(each, results.TIMED, round(time * 1e3, 4), confirmed=True)
                for each, time in seconds.items()
                if time < float("inf")
            )
            spec, later = self._spec, key._replace(part=key.part + 1)
            kept.put(Result(later, winner, timings, spec.example, work=spec.work))
        if rest is None or rest.choice == winner:
            below = tuple((name, size - 1) for name, size in self._spec.sizes.items())
            kept.put(dataclasses.replace(kept.get(key) or self._result, largest=below))
            self._forget_plans()
        message = "timed %s (%s) at its full size, an %s: chose %s"
        log.info(message, key.site, key.label, self._spec.example, winner)


def runner_up(
    result: Result, choice: Candidate, is_usable: Callable[[Candidate], bool]
) -> Candidate | None:
    losers = {t.candidate: t.ms for t in result.timings if t.ms and t.candidate != choice}
    return min(filter(is_usable, losers), key=losers.__getitem__, default=None)
