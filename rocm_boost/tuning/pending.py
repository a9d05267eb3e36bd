"""The plan for a shape class whose verdict is open."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from rocm_boost import log
from rocm_boost.hardware import devices
from rocm_boost.state import process
from rocm_boost.tuning import conditions, signals, store, timer, trial
from rocm_boost.tuning.contest import Contest
from rocm_boost.tuning.results import Key
from rocm_boost.tuning.trial_call import Runner, TrialCall, run_stock

REST_SECONDS = 5.0
"""Between two trials of one class: the program gets on, and a noisy moment passes."""
# A class that is postponed for ever must not pay for the checks on every call.
_EAGER_RETRIES = 64
_RETRY_SECONDS = 2.0
_NOTICEABLE_SECONDS, _MAX_WASTED_SECONDS = 0.05, 1.0


def is_given_up(key: Key) -> bool:
    """Whether this process will run no further trial of the class. A later one starts afresh."""
    return process.trial_waits[key].until == math.inf


class PendingTrial:
    """Runs the trial at the first call that allows one, and `meanwhile` until then."""

    def __init__(
        self, contest: Contest, meanwhile: Runner | None, decide_again: Callable[[], Runner | None]
    ) -> None:
        self._contest, self._decide_again = contest, decide_again
        self._meanwhile = meanwhile or run_stock
        self._wait = process.trial_waits[contest.key]

    def run(self, call: TrialCall) -> Any:
        # A warm-up for a graph has dummy data, and addresses in the program's caches.
        if self.attempt(call, is_live=not self._contest.spec.replayed):
            return (self._decide_again() or run_stock)(call)
        return self._meanwhile(call)

    def attempt(self, call: TrialCall, *, is_live: bool) -> bool:
        """Run the trial if it may run now. Returns whether the class must be decided again.

        It raises only what the program's own signal handler has raised.
        """
        start, key = timer.clock(), self._contest.key
        if start < self._wait.until:
            return False
        bad_moment = conditions.bad_moment(despite_pause=self._contest.spares_a_repair)
        if self._contest.spec.has_run_out and not devices.is_capturing():
            bad_moment = None  # Nothing is timed, so noise and determinism do not come into it.
        if cause := bad_moment or self._trial(call, is_live=is_live):
            log.debug_once((key.site, cause), "no trial at %s: %s", key.site, cause)
            if cause != self._wait.cause:
                self._wait.cause = cause
                process.note_activity()
            if bad_moment:  # It may last for ever, so it must cost a call nothing.
                return False
            self._count_waste(timer.clock() - start, cause)
            store.current().refresh()  # Another rank may have had the time, or the card.
        return is_given_up(key) or store.current().get(key) != self._contest.known

    def _trial(self, call: TrialCall, *, is_live: bool) -> str | None:
        """Run the trial. Returns None, or why it did not run to its end."""
        wait = self._wait
        try:
            trial.run(self._contest, call, is_live=is_live)
            wait.cause = None
            # Many sampled classes share one time limit, so each gets a single trial in a process.
            is_last = self._contest.spec.is_sampled and not process.settings.tuning
            wait.until = math.inf if is_last else timer.clock() + REST_SECONDS
            return None
        except conditions.Postponed as error:
            wait.postponements += 1
            if wait.postponements >= _EAGER_RETRIES or isinstance(error, conditions.OutOfTime):
                wait.until = timer.clock() + _RETRY_SECONDS
            return str(error)
        except Exception as error:
            cause = signals.our_failure(error)
            wait.until = math.inf
            if not devices.is_out_of_memory(error):
                log.warn_once(
                    "trial", "a trial at %s broke off (%s)", self._contest.key.site, cause
                )
            return cause

    def _count_waste(self, seconds: float, cause: str) -> None:
        wait, site = self._wait, self._contest.key.site
        if seconds > _NOTICEABLE_SECONDS:
            wait.wasted_seconds += seconds
        if wait.wasted_seconds > _MAX_WASTED_SECONDS:
            message = "spent %.1f s on a trial at %s, and gave up: %s"
            log.warn_once("trial", message, wait.wasted_seconds, site, cause)
            wait.until = math.inf
