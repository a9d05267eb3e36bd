"""Who competes for a shape class."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rocm_boost.tuning import conditions, results, verdict
from rocm_boost.tuning.results import STOCK, Candidate, Key, Result
from rocm_boost.tuning.trial_call import Runner, TrialSpec


@dataclass(frozen=True)
class Contest:
    key: Key
    spec: TrialSpec
    known: Result | None
    """What was stored for the class when this was drawn up."""
    candidates: tuple[Candidate, ...]
    """The most promising first."""
    incumbent: Candidate
    prepare: Callable[[Any, Candidate], Runner]
    """Given a spec, the runner of STOCK or of a candidate."""
    suits: Callable[[Any, Candidate], bool]
    """Given a spec, whether STOCK or a candidate can take such a call."""
    is_in_class: Callable[[Any], bool]
    linear_memory: frozenset[Candidate]
    """Those that need far less memory than an unfused stock call."""
    repaired: bool
    """STOCK is a repair."""

    @property
    def spares_a_repair(self) -> bool:
        """Whether a candidate could replace a costly repair, after only a check on a slice."""
        return self.repaired and bool(self.linear_memory)

    def is_open(self, result: Result) -> bool:
        """Whether this call can add to the result, which another process may have just written."""
        can_defend = result.standing_choice in (None, STOCK, *self.candidates)
        is_ours = can_defend and result.covers(self.spec.sizes)
        return is_ours and not verdict.is_final(result, self.candidates)

    def defenders(self, result: Result) -> list[Candidate]:
        """The shipped rule and the winner so far, which enter every race."""
        both = dict.fromkeys((self.incumbent, result.standing_choice))
        return [c for c in both if c and c != STOCK and c not in result.dropped]

    def challengers(self, result: Result) -> list[Candidate]:
        """The other candidates that are to race. Those with an unconfirmed timing go first."""
        waiting = verdict.waiting(result, self.candidates)
        if conditions.is_search(result):
            # The cause of a failure, a missing compiler say, may be gone.
            barred = {c for c, t in result.dropped.items() if t.outcome != results.FAILED}
            waiting = [c for c in self.candidates if c not in barred]
        waiting.sort(key=lambda candidate: result.ms(candidate) is None)
        return [c for c in waiting if c not in self.defenders(result)]
