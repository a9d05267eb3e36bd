"""Who takes the calls of one spec. `docs/settings.md` gives the order in words."""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from rocm_boost import log, settings
from rocm_boost.dispatch.call import Spec
from rocm_boost.dispatch.patch_at_site import PatchAtSite
from rocm_boost.dispatch.runner import CandidateRunner
from rocm_boost.dispatch.stored import StoredResults
from rocm_boost.state import process
from rocm_boost.tuning import conditions, pending, toolchain, trial
from rocm_boost.tuning.results import STOCK, Candidate, Key, Result
from rocm_boost.tuning.trial_call import Runner, run_stock
from rocm_boost.verdicts import Why

T = TypeVar("T")

_COMPILED = "compiled code gets no trial, and nothing is stored for it"


class PatchKind(enum.Enum):
    REPAIR = enum.auto()
    SPEED_UP = enum.auto()


class Decision:
    def __init__(
        self,
        spec: Spec,
        patches: Sequence[PatchAtSite],
        stored: StoredResults,
        is_batch_invariant: Callable[[], bool],
        forget_plans: Callable[[], None],
    ) -> None:
        self._spec, self._stored, self._forget_plans = spec, stored, forget_plans
        self._is_batch_invariant = is_batch_invariant
        self._patches = {each.name: each for each in patches}
        self._shipped: Candidate | None = None
        self._key: Key | None = None

        admitted = [each for each in patches if self._ask(each, PatchAtSite.admits)]
        repairs = [each for each in admitted if each.patch.repair]
        forced = self._first(repairs, PatchAtSite.forced)
        self._repair = forced or self._first(repairs, PatchAtSite.shipped)
        speed_ups = [each for each in admitted if not each.patch.repair]
        # Under a repair, a speed-up that calls the host's kernel would meet the fault.
        self._speed_ups = [p for p in speed_ups if p.patch.own_kernel or not self._repair]
        self._explain([p for p in speed_ups if p not in self._speed_ups], self._repair)

    def plan(self) -> Runner | None:
        """`ROCM_BOOST_ENABLE`, else a stored result, else a trial, else the shipped rule."""
        if forced := self._first(self._speed_ups, PatchAtSite.forced):
            return self._settled(forced)
        self._shipped = self._first(self._speed_ups, PatchAtSite.shipped)
        if reason := self._why_unmeasurable():
            return self._settled(self._shipped, reason)
        key, result = self._stored.look_up(self._spec, self._shipped, repaired=bool(self._repair))
        self._key = key
        candidate = self._chosen_by(result) if result else self._shipped
        if reason := self._why_no_trial(key, result):
            return self._settled(candidate, reason)
        return self._awaiting_trial(key, self.plan_for(candidate))

    def plan_for(self, speed_up: Candidate | None) -> Runner | None:
        """Runs this speed-up, or without one the repair. None if the call needs neither."""
        runner = None
        for candidate in filter(None, (self._repair, speed_up)):
            patch = self._patches[candidate.patch]
            runner = CandidateRunner(patch, candidate, self._spec, runner, self._after_failure)
        return runner.run if runner else None

    def kind_that_may_take(self) -> PatchKind | None:
        """For a traced call, whose sizes are placeholders."""
        if self._repair:
            return PatchKind.REPAIR
        speed_ups = self._speed_ups
        if (
            self._first(speed_ups, PatchAtSite.forced)
            or self._first(speed_ups, PatchAtSite.shipped)
            or (speed_ups and self._stored.has_a_win(self._spec, speed_ups))
        ):
            return PatchKind.SPEED_UP
        self._explain(speed_ups, None, _COMPILED)
        return None

    def is_settled_by_sizes(self) -> bool:
        """For a declined call: would every call of these sizes be, whatever its mask or strides?"""
        spec = self._spec
        if spec.unsupported or spec.may_need_rescue:
            return False
        if log.logger.isEnabledFor(logging.DEBUG):  # Every reason is to be logged.
            return False
        speed_ups = (each for each in self._patches.values() if not each.patch.repair)
        if any(each.could_take_unmeasured(spec) for each in speed_ups):
            return False
        if not (spec.size and spec.device.is_gpu):
            return True
        try:
            return not (conditions.are_on(spec.device) or self._stored.exist_for(spec.device))
        except Exception:  # Only a shortcut is lost.
            return False

    def _settled(self, candidate: Candidate | None, unmeasured: str = "") -> Runner | None:
        self._explain(self._speed_ups, candidate, unmeasured)
        return self.plan_for(candidate)

    def _explain(
        self, patches: Iterable[PatchAtSite], taker: Candidate | None, unmeasured: str = ""
    ) -> None:
        """Record why speed-ups that admit the call do not get it."""
        for each in patches:
            if taker is None:
                reasons = (self._ask(each, PatchAtSite.outside_rule), unmeasured)
                each.decline(Why.NOT_CHOSEN, ", and ".join(filter(None, reasons)))
            elif taker.patch != each.name:
                each.decline(Why.NOT_CHOSEN, f"{taker.patch} takes it")

    def _why_unmeasurable(self) -> str | None:
        """Why neither a trial nor a stored result can decide the call, if neither can."""
        if not self._speed_ups:
            return "no speed-up admits it"
        if not self._spec.size:
            return "it is too small to repay a trial"
        if not self._spec.device.is_gpu:
            return "only calls on a GPU are measured"
        if self._spec.observed:
            return "the program would see a trial's extra calls"
        if self._is_batch_invariant():
            return "batch-invariant mode rules measurements out"
        return None

    def _why_no_trial(self, key: Key, result: Result | None) -> str | None:
        device = self._spec.device
        if result and trial.is_final(result):
            return f"it was measured here: {trial.describe(result)}"
        if pending.is_given_up(key):
            return "its trial was given up in this process"
        if settings.TRIAL in process.settings.disabled:
            return "trials are disabled"
        if not conditions.are_on(device):
            return f"{device.arch or device.name} gets trials only under `rocm-boost tune`"
        return _COMPILED if self._spec.compiled else None

    def _awaiting_trial(self, key: Key, meanwhile: Runner | None) -> Runner | None:
        # Each patch's best candidate, then each one's second best, and so on.
        rounds = itertools.zip_longest(*(each.candidates(self._spec) for each in self._speed_ups))
        entrants = list(filter(None, (self._shipped, *itertools.chain.from_iterable(rounds))))
        if not entrants:
            return meanwhile
        stock = self._preparer(self._repair) if self._repair else lambda: run_stock
        contest = trial.Trial(
            key,
            self._spec.device,
            self._spec.example,
            {STOCK: stock, **{candidate: self._preparer(candidate) for candidate in entrants}},
            self._shipped or STOCK,
            frozenset(c for c in entrants if self._patches[c.patch].patch.linear_memory),
            repaired=self._repair is not None,
        )

        def plan_from(result: Result) -> Runner | None:
            return self.plan_for(self._chosen_by(result))

        return pending.PendingTrial(contest, meanwhile, plan_from, self._forget_plans).run

    def _preparer(self, candidate: Candidate) -> Callable[[], Runner]:
        return functools.partial(self._patches[candidate.patch].prepare, self._spec, candidate)

    def _chosen_by(self, result: Result) -> Candidate | None:
        return self._stored.choice(result, self._spec, self._speed_ups, self._shipped)

    def _after_failure(self, candidate: Candidate) -> None:
        self._forget_plans()
        patch = self._patches[candidate.patch].patch
        triton_cannot_start = patch.own_kernel and toolchain.has_failed()
        if self._key is not None and not patch.repair and not triton_cannot_start:
            with contextlib.suppress(Exception):  # The failure itself has had its warning.
                self._stored.ban(self._key, candidate)

    def _first(
        self, patches: Iterable[PatchAtSite], question: Callable[..., Candidate | None]
    ) -> Candidate | None:
        return next(filter(None, (self._ask(each, question) for each in patches)), None)

    def _ask(self, patch: PatchAtSite, question: Callable[[PatchAtSite, Spec], T]) -> T | None:
        """One patch's failure leaves the others on."""
        try:
            return question(patch, self._spec)
        except Exception as error:
            patch.fail(log.summary(error))
            return None
