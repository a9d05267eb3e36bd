"""The plan for a shape class that waits for its trial."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rocm_boost import log
from rocm_boost.hardware import devices
from rocm_boost.patching.plans import run_stock
from rocm_boost.tuning import conditions, trial
from rocm_boost.tuning.results import Key, Result
from rocm_boost.tuning.trial import Call, Runner

# A class that is postponed for ever must not pay for the checks on every call.
_EAGER_RETRIES = 64
_RETRY_SECONDS = 2.0
_NOTICEABLE_SECONDS, _MAX_WASTED_SECONDS = 0.05, 1.0


@dataclass
class _Wait:
    postponements: int = 0
    wasted_seconds: float = 0.0
    until: float = -math.inf


_waits: defaultdict[Key, _Wait] = defaultdict(_Wait)


def is_given_up(key: Key) -> bool:
    """Whether this process will try no more. A later one starts afresh."""
    return _waits[key].until == math.inf


def forget() -> None:
    _waits.clear()


class Pending:
    def __init__(
        self,
        contest: trial.Trial,
        meanwhile: Runner | None,
        plan_for: Callable[[Result], Runner | None],
        replan: Callable[[], None],
    ) -> None:
        self._trial, self._plan_for, self._replan = contest, plan_for, replan
        self._meanwhile = meanwhile or run_stock
        self._wait = _waits[contest.key]

    def run(self, call: Call) -> Any:
        is_due = conditions.clock() >= self._wait.until
        return (self._try(call) if is_due else self._meanwhile)(call)

    def _try(self, call: Call) -> Runner:
        site, start = self._trial.key.site, conditions.clock()
        try:
            if cause := conditions.bad_moment(despite_pause=self._trial.spares_a_repair):
                return self._without_trial(cause)
            runner = self._plan_for(self._trial.settle(call))
            self._replan()
            return runner or run_stock
        except trial.OutOfTime as error:
            cause = self._give_up(str(error))
        except trial.Postponed as error:
            cause = str(error)
            self._wait.postponements += 1
            if self._wait.postponements >= _EAGER_RETRIES:
                self._wait.until = conditions.clock() + _RETRY_SECONDS
        except Exception as error:
            cause = self._give_up(log.summary(error))
            if not devices.is_out_of_memory(error):
                log.warn_once("trial", "a trial at %s broke off (%s)", site, cause)
        if (spent := conditions.clock() - start) > _NOTICEABLE_SECONDS:
            self._wait.wasted_seconds += spent
        if self._wait.wasted_seconds > _MAX_WASTED_SECONDS:
            seconds = self._wait.wasted_seconds
            log.warn_once(
                "trial", "spent %.1f s on a trial at %s, and gave up: %s", seconds, site, cause
            )
            self._give_up(cause)
        return self._without_trial(cause)

    def _without_trial(self, cause: str) -> Runner:
        site = self._trial.key.site
        log.debug_once((site, cause), "no trial at %s: %s", site, cause)
        return self._meanwhile

    def _give_up(self, cause: str) -> str:
        self._wait.until = math.inf
        self._replan()
        return cause
