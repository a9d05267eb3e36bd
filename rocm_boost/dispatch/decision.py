"""Who takes the calls of one spec. `docs/settings.md` gives the order in words."""

from __future__ import annotations

import contextlib
import enum
import itertools
import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from rocm_boost import log
from rocm_boost.dispatch.call import Call, Spec
from rocm_boost.dispatch.gain import estimate
from rocm_boost.dispatch.patch_at_site import PatchAtSite
from rocm_boost.dispatch.runner import CandidateRunner
from rocm_boost.dispatch.stored import Found, StoredResults
from rocm_boost.state import process
from rocm_boost.tuning import conditions, oversight, pending, signals, toolchain, verdict
from rocm_boost.tuning.contest import Contest
from rocm_boost.tuning.results import STOCK, Candidate, Key, Result
from rocm_boost.tuning.trial_call import Runner, run_stock
from rocm_boost.verdicts import Decline, Why

T = TypeVar("T")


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
        self._found = Found(None, None, None)

        admitted = [each for each in patches if self._ask(each, PatchAtSite.admits)]
        repairs = [each for each in admitted if each.is_repair_on(spec.device)]
        forced = self._first(repairs, PatchAtSite.forced)
        self._repair = forced or self._first(repairs, PatchAtSite.shipped)
        speed_ups = [each for each in admitted if each not in repairs]
        # Under a repair, a speed-up that calls the host's kernel would meet the fault.
        self._speed_ups = [p for p in speed_ups if p.patch.own_kernel or not self._repair]
        self._explain([p for p in speed_ups if p not in self._speed_ups], self._repair)

    def plan(self) -> Runner | None:
        """`ROCM_BOOST_ENABLE`, else a stored result, else a trial, else the shipped rule."""
        candidate, contest = self._choose()
        plan = self._overseen(candidate)
        return pending.PendingTrial(contest, plan, self._decide_again).run if contest else plan

    def settle(self, template: Call) -> bool:
        """Run any trial now, on seeded inputs. Returns whether a speed-up may take such calls."""
        candidate, contest = self._choose()
        if contest and pending.PendingTrial(contest, None, self._decide_again).attempt(
            template, is_live=False
        ):
            self._forget_plans()
            candidate, contest = self._choose()
        return bool(candidate or contest)

    def note_capture(self) -> None:
        """The call came in a capture that nobody announced, so have the next run prepare for it."""
        key, result, _ = self._found
        if key and conditions.are_on(self._spec.device) and not (result and result.unannounced):
            self._stored.expect_captures(key)

    def awaits_capture(self) -> bool:
        """Whether a program has captured such a call without saying so beforehand."""
        self._choose()
        return bool(self._found.result and self._found.result.unannounced)

    def rehearse(self, call: Call) -> None:
        """On an eager call that may be the warm-up for such a capture: settle it, and compile."""
        # While a trial captures its own graphs, no other thread can draw random numbers.
        if threading.current_thread() is threading.main_thread():
            self.settle(call)
        self.compile_for(call)

    def compile_for(self, call: Call) -> None:
        """Run the chosen speed-up once, where the program cannot see it."""
        candidate, _ = self._choose()
        if candidate and (plan := self.plan_for(candidate)):
            with contextlib.suppress(Exception):  # The real call will raise it again.
                plan(call.on_scratch_output())

    def plan_for(self, speed_up: Candidate | None) -> Runner | None:
        """Runs this speed-up, or without one the repair. None if the call needs neither."""
        runner = None
        for candidate in filter(None, (self._repair, speed_up)):
            patch, spec = self._patches[candidate.patch], self._spec
            # Under a repair, a trial's stock call is the repair, which is ours too.
            gain = estimate(spec, candidate, None if self._repair else self._found.guide)
            runner = CandidateRunner(patch, candidate, spec, runner, self._after_failure, gain)
        return runner.run if runner else None

    @property
    def is_repaired(self) -> bool:
        return self._repair is not None

    @property
    def has_speed_ups(self) -> bool:
        return bool(self._speed_ups)

    def may_take_other_sizes(self) -> bool:
        """For a traced call whose sizes are placeholders: would a setting, rule or result apply?"""
        speed_ups = self._speed_ups
        return bool(
            self._first(speed_ups, PatchAtSite.forced)
            or self._first(speed_ups, PatchAtSite.shipped)
            or self._stored.has_a_win(self._spec, speed_ups)
        )

    def is_on_trial(self) -> bool:
        """Whether calls like this one get trials."""
        return not self._why_unmeasurable() and conditions.are_on(self._spec.device)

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
        if not (spec.size and spec.device.is_gpu) or (spec.is_decode_step and not spec.replayed):
            return True
        try:
            return not (conditions.are_on(spec.device) or self._stored.exist_for(spec.device))
        except Exception:  # Only a shortcut is lost.
            return False

    def _choose(self) -> tuple[Candidate | None, Contest | None]:
        """The speed-up to run for now, and the trial that is due, if any."""
        if forced := self._first(self._speed_ups, PatchAtSite.forced):
            return self._settled(forced)
        self._shipped = self._first(self._speed_ups, PatchAtSite.shipped)
        if reason := self._why_unmeasurable():
            return self._settled(self._shipped, reason)
        # Each patch's best candidate, then each one's second best, and so on.
        rounds = itertools.zip_longest(*(each.candidates(self._spec) for each in self._speed_ups))
        offered = list(filter(None, (self._shipped, *itertools.chain.from_iterable(rounds))))
        key, result, guide = self._found = self._stored.look_up(
            self._spec, self._shipped, offered, self.is_repaired
        )
        candidate = self._chosen_by(guide) if guide else self._shipped
        if result and candidate == result.choice:  # A later release may no longer offer it.
            offered += filter(None, [candidate])
        # `oversight` has timed a later part at its full size, of which a sample says nothing.
        is_beyond_samples = self._spec.is_sampled and key and key.part > 1
        has_contest = offered and not is_beyond_samples
        contest = self._contest(key, result, offered) if key and has_contest else None
        if reason := self._why_no_trial(contest, result):
            return self._settled(candidate, reason)
        return candidate, contest

    def _decide_again(self) -> Runner | None:
        self._forget_plans()
        return self._overseen(self._choose()[0])

    def _overseen(self, candidate: Candidate | None) -> Runner | None:
        """`plan_for`. A choice that has won only on a sample is timed at this size, too."""
        spec, result, plan = self._spec, self._found.result, self.plan_for(candidate)
        is_from_a_sample = result and result.key.part == 1 and result.choice == (candidate or STOCK)
        if not (spec.is_sampled and result and is_from_a_sample) or spec.replayed:
            return plan
        usable = {STOCK, *(c for each in self._speed_ups for c in each.candidates(spec))}
        rival = oversight.runner_up(result, candidate or STOCK, usable.__contains__)
        if not (rival and conditions.are_on(spec.device)):
            return plan
        rivals = self.plan_for(None if rival == STOCK else rival)
        runners = {candidate or STOCK: plan or run_stock, rival: rivals or run_stock}
        watch = oversight.Oversight(spec, result, runners, self._forget_plans)
        return watch.run if watch.turn() else plan

    def _settled(
        self, candidate: Candidate | None, unmeasured: Decline | None = None
    ) -> tuple[Candidate | None, None]:
        self._explain(self._speed_ups, candidate, unmeasured)
        if unmeasured and not (candidate or self._repair):
            self._note_obstacle(unmeasured)
        return candidate, None

    def _explain(
        self,
        patches: Iterable[PatchAtSite],
        taker: Candidate | None,
        unmeasured: Decline | None = None,
    ) -> None:
        """Record why speed-ups that admit the call do not get it."""
        why, cause = unmeasured or (Why.NOT_CHOSEN, "")
        for each in patches:
            if taker is None:
                reasons = (self._ask(each, PatchAtSite.outside_rule), cause)
                each.decline(why, ", and ".join(filter(None, reasons)))
            elif taker.patch != each.name:
                each.decline(Why.NOT_CHOSEN, f"{taker.patch} takes it")

    def _note_obstacle(self, unmeasured: Decline) -> None:
        """For the record of the run. Where the guards disagree, their own reasons must do."""
        why, reason = unmeasured if self._speed_ups else (Why.UNSUPPORTED, self._spec.unsupported)
        if reason and (patch := next(iter(self._patches.values()), None)):
            process.note_obstacle(patch.site.name, why, reason)

    def _why_unmeasurable(self) -> Decline | None:
        """Why neither a trial nor a stored result can decide the call, if neither can."""
        if not self._speed_ups:
            return Decline(Why.UNSUPPORTED, "no speed-up admits it")
        if not self._spec.size:
            return Decline(Why.TOO_SMALL, "it is too small to repay a trial")
        if not self._spec.device.is_gpu:
            return Decline(Why.ON_CPU, "only calls on a GPU are measured")
        if self._spec.observed:
            return Decline(Why.NOT_CHOSEN, "the program would see a trial's extra calls")
        if self._is_batch_invariant():
            return Decline(Why.NOT_CHOSEN, "batch-invariant mode rules measurements out")
        return None

    def _why_no_trial(self, contest: Contest | None, result: Result | None) -> Decline | None:
        is_open = contest and result and contest.is_open(result)
        if result and result.choice and (not is_open or pending.is_given_up(result.key)):
            return Decline(Why.LOST, f"it was measured here: {verdict.describe(result)}")
        if contest is None:
            reason: str | None = "no result covers it, and no trial would"
        elif pending.is_given_up(contest.key):
            reason = "its trial was given up in this process"
        else:
            reason = conditions.why_off(self._spec.device)
        return Decline(Why.NOT_CHOSEN, reason) if reason else None

    def _contest(self, key: Key, result: Result | None, offered: Sequence[Candidate]) -> Contest:
        return Contest(
            key,
            self._spec,
            result,
            tuple(dict.fromkeys(offered)),
            self._shipped or STOCK,
            self._prepare,
            self._suits,
            self._is_in_class,
            frozenset(c for c in offered if self._patches[c.patch].patch.linear_memory),
            self.is_repaired,
        )

    def _prepare(self, spec: Spec, candidate: Candidate) -> Runner:
        chosen = self._repair if candidate == STOCK else candidate
        return self._patches[chosen.patch].prepare(spec, chosen) if chosen else run_stock

    def _suits(self, spec: Spec, candidate: Candidate) -> bool:
        return candidate == STOCK or self._patches[candidate.patch].suits(spec, candidate)

    def _is_in_class(self, other: Spec) -> bool:
        """For this spec at other sizes."""
        return other.size == self._spec.size and all(
            each.is_within_rule(other) == each.is_within_rule(self._spec)
            for each in self._speed_ups
        )

    def _chosen_by(self, result: Result) -> Candidate | None:
        return self._stored.choice(result, self._spec, self._speed_ups, self._shipped)

    def _after_failure(self, candidate: Candidate) -> None:
        self._forget_plans()
        patch = self._patches[candidate.patch].patch
        triton_cannot_start = patch.own_kernel and toolchain.has_failed()
        key = self._found.key or (self._found.result and self._found.result.key)
        if key and not patch.repair and not triton_cannot_start:
            with contextlib.suppress(Exception):  # The failure itself has had its warning.
                self._stored.ban(key, candidate)

    def _first(
        self, patches: Iterable[PatchAtSite], question: Callable[..., Candidate | None]
    ) -> Candidate | None:
        return next(filter(None, (self._ask(each, question) for each in patches)), None)

    def _ask(self, patch: PatchAtSite, question: Callable[[PatchAtSite, Spec], T]) -> T | None:
        """One patch's failure leaves the others on."""
        try:
            return question(patch, self._spec)
        except Exception as error:
            patch.fail(signals.our_failure(error))
            return None
