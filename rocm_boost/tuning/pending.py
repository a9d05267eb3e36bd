"""The plan for a shape class that waits for its trial."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from rocm_boost import log
from rocm_boost.hardware import devices
from rocm_boost.state import process
from rocm_boost.tuning import conditions, timer, trial
from rocm_boost.tuning.results import Key, Result
from rocm_boost.tuning.trial_call import Runner, TrialCall, run_stock

# A class that is postponed for ever must not pay for the checks on every call.
_EAGER_RETRIES = 64
_RETRY_SECONDS = 2.0
_NOTICEABLE_SECONDS, _MAX_WASTED_SECONDS = 0.05, 1.0


def is_given_up(key: Key) -> bool:
    """Whether this process will try no more. A later one starts afresh."""
    return process.trial_waits[key].until == math.inf


class PendingTrial:
    """Runs the trial at the first call that allows one, and `meanwhile` until then."""

    def __init__(
        self,
        contest: trial.Trial,
        meanwhile: Runner | None,
        plan_for: Callable[[Result], Runner | None],
        forget_plans: Callable[[], None],
    ) -> None:
        self._trial, self._plan_for, self._forget_plans = contest, plan_for, forget_plans
        self._meanwhile = meanwhile or run_stock
        self._wait = process.trial_waits[contest.key]

    def run(self, call: TrialCall) -> Any:
        is_due = timer.clock() >= self._wait.until
        return (self._try(call) if is_due else self._meanwhile)(call)

    def _try(self, call: TrialCall) -> Runner:
        site, start = self._trial.key.site, timer.clock()
        try:
            if cause := conditions.bad_moment(despite_pause=self._trial.spares_a_repair):
                return self._without_trial(cause)
            runner = self._plan_for(self._trial.settle(call))
            self._forget_plans()
            return runner or run_stock
        except trial.OutOfTime as error:
            cause = self._give_up(str(error))
        except trial.Postponed as error:
            cause = str(error)
            self._wait.postponements += 1
            if self._wait.postponements >= _EAGER_RETRIES:
                self._wait.until = timer.clock() + _RETRY_SECONDS
        except Exception as error:
            cause = self._give_up(log.summary(error))
            if not devices.is_out_of_memory(error):
                log.warn_once("trial", "a trial at %s broke off (%s)", site, cause)
        if (spent := timer.clock() - start) > _NOTICEABLE_SECONDS:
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
        self._forget_plans()
        return cause
