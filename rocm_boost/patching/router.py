"""Who decides a call. One router serves every patch at a seam."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from rocm_boost import log, settings
from rocm_boost.hardware.devices import Device
from rocm_boost.patching.choices import Choice, Member
from rocm_boost.patching.measured import COMPILED, Measured
from rocm_boost.patching.plans import Plan
from rocm_boost.patching.records import Facts, Seam
from rocm_boost.tuning.trial import Runner

T = TypeVar("T")

UNDECIDED: Any = object()
REPAIR, SPEED_UP = "repair", "speed-up"
_MAX_PLANS = 4096  # A server sees endless lengths.

routers: dict[str, Router] = {}
"""By seam name, for compiled code, which can hold a name but not an object."""


class Router:
    """Decides once for each signature, so that a later call costs one dictionary look-up."""

    def __init__(self, seam: Seam, members: Sequence[Member]) -> None:
        self.seam = seam
        self.members = sorted(members, key=lambda member: not member.patch.repair)
        self.plans: dict[Hashable, Runner | None] = {}
        """What to do with a call of each signature. None is the stock call."""
        routers[seam.name] = self

    def decide(
        self,
        signature: Hashable,
        describe: Callable[[T], Facts],
        about: T,
        outline: Hashable | None = None,
    ) -> Runner | None:
        """Make and keep the plan for a new signature. Never raises.

        `outline` is a cheaper signature, of sizes, dtype and device alone. It is entered as the
        stock call if those already rule every patch out, so that most calls are declined at once.
        """
        if len(self.plans) >= _MAX_PLANS:
            self.plans.clear()

        def step() -> Runner | None:
            facts = describe(about)
            plan = self._plan(facts)
            if plan is None and outline is not None and self._is_out_of_reach(facts):
                self.plans[outline] = None
            return plan

        plan = self.plans[signature] = self.safely(step)
        return plan

    def when_tracing(self, describe: Callable[[], Facts]) -> str | None:
        """REPAIR or SPEED_UP if calls of this shape may be taken, whatever their size."""

        def kind() -> str | None:
            facts = describe()
            repair, members = self._admit(facts)
            if repair:
                return REPAIR
            chosen = self._first(members, Member.forced, facts)
            chosen = chosen or self._first(members, Member.shipped, facts)
            wanted = chosen or (members and Measured(self.seam, facts, members).has_any_win())
            for member in () if wanted else members:
                member.pass_over(facts, None, COMPILED)
            return SPEED_UP if wanted else None

        return self.safely(kind)

    def decline(self, cause: str) -> None:
        """Log a cause that rules out every patch."""
        for member in self.members:
            member.decline(cause)

    def repairs_for(self, gpus: Sequence[Device]) -> list[str]:
        """The repairs without which output on these cards may be wrong. Unknown cards need any."""
        archs = {gpu.arch for gpu in gpus}
        return [
            member.patch.name
            for member in self.members
            if member.patch.mends_output
            and member.patch.name not in settings.current.disabled
            and (member.is_enabled or not archs or archs & member.site.gate)
        ]

    def has_rescue_for(self, device: Device) -> bool:
        return device.is_gpu and any(
            member.patch.rescue
            and member.patch.name not in settings.current.disabled
            and device.arch in member.site.gate
            for member in self.members
        )

    def _plan(self, facts: Facts) -> Runner | None:
        repair, members = self._admit(facts)
        measured = Measured(self.seam, facts, members, repair, self.members)
        failed = functools.partial(self._failed, measured)
        repair_plan = Plan(repair, None, failed) if repair else None

        def plan_for(choice: Choice | None) -> Runner | None:
            plan = Plan(choice, repair_plan, failed) if choice else repair_plan
            return plan.run if plan else None

        if forced := self._first(members, Member.forced, facts):
            for member in members:
                member.pass_over(facts, forced)
            return plan_for(forced)
        shipped = self._first(members, Member.shipped, facts)
        try:
            return measured.plan(shipped, plan_for, self.plans.clear)
        except Exception as error:  # A fault in measuring must not cost a repair.
            self._stop([m for m in self.members if not m.patch.repair], error)
            return plan_for(None)

    def _is_out_of_reach(self, facts: Facts) -> bool:
        """For a call that needs no repair: would its mask, strides and the like change nothing?"""
        if facts.unusual or log.logger.isEnabledFor(logging.DEBUG):  # Every cause is to be logged.
            return False
        speed_ups = [member for member in self.members if not member.patch.repair]
        if any(member.covers(facts) for member in speed_ups):
            return False
        try:
            return not Measured(self.seam, facts, speed_ups).could_matter()
        except Exception:  # Only a shortcut is lost.
            return False

    def _admit(self, facts: Facts) -> tuple[Choice | None, list[Member]]:
        """The repair that the call needs, if any, and the speed-ups that are safe for it."""
        admitted = [m for m in self.members if _ask(m, Member.admits, facts)]
        repairs = [member for member in admitted if member.patch.repair]
        repair = self._first(repairs, Member.forced, facts)
        repair = repair or self._first(repairs, Member.shipped, facts)
        speed_ups = []
        for member in (member for member in admitted if not member.patch.repair):
            if member.patch.own_kernel or not repair:
                speed_ups.append(member)
            else:
                member.pass_over(facts, repair)
        return repair, speed_ups

    @staticmethod
    def _first(
        members: list[Member], question: Callable[[Member, Facts], Choice | None], facts: Facts
    ) -> Choice | None:
        return next(filter(None, (_ask(member, question, facts) for member in members)), None)

    def _failed(self, measured: Measured, choice: Choice) -> None:
        self.plans.clear()
        with contextlib.suppress(Exception):  # The failure itself has had its warning.
            measured.drop(choice)

    def safely(self, step: Callable[[], T]) -> T | None:
        """None if the step fails, which stops the seam's speed-ups."""
        try:
            return step()
        except Exception as error:
            self._stop(self.members, error)
            return None

    def _stop(self, members: Sequence[Member], error: Exception) -> None:
        cause = log.summary(error)
        for member in members:
            member.tally.failure = cause
        risk = ", and its output may be wrong" if any(m.patch.mends_output for m in members) else ""
        log.warn_once(
            "routing",
            "could not route a call at %s (%s). The stock call runs instead%s",
            *(self.seam.name, cause, risk),
        )


def _ask(member: Member, question: Callable[[Member, Facts], T], facts: Facts) -> T | None:
    """One patch's failure leaves the others on."""
    try:
        return question(member, facts)
    except Exception as error:
        member.fail(log.summary(error))
        return None
