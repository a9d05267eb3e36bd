"""What one patch makes of a call at one site, under the user's settings."""

from __future__ import annotations

from typing import Any

from rocm_boost import log
from rocm_boost.dispatch.call import Spec
from rocm_boost.dispatch.patch import Implementation, Objection, Patch, Values
from rocm_boost.dispatch.site import Site, no_objection
from rocm_boost.hardware import architectures
from rocm_boost.hardware.devices import Device
from rocm_boost.state import Tally, process
from rocm_boost.tuning.results import Candidate
from rocm_boost.tuning.trial_call import Runner
from rocm_boost.verdicts import Decline, Why


class PatchAtSite:
    def __init__(self, patch: Patch, implementation: Implementation[Any], site: Site) -> None:
        self.patch, self.implementation, self.site = patch, implementation, site
        self.name, self._limits = patch.name, patch.limits
        was_timed_here = not implementation.timed_at or site.name in implementation.timed_at
        self.gate: frozenset[str] = implementation.gate if was_timed_here else frozenset()

    @property
    def tally(self) -> Tally:
        return process.tally(self.name, self.site.name)

    @property
    def is_disabled(self) -> bool:
        disabled = process.settings.disabled
        return self.name in disabled or self.site.name in disabled

    @property
    def is_enabled(self) -> bool:
        return self.name in process.settings.enabled

    @property
    def user_values(self) -> Values:
        return process.settings.set_for(self.name)

    @property
    def yields_to_host(self) -> bool:
        """Whether the host's own tuning suspends the shipped rule. A tile of the user's stands."""
        has_users_tile = any(p.tile and p.name in self.user_values for p in self.patch.parameters)
        return self.implementation.upstream is not no_objection and not has_users_tile

    def is_repair_on(self, device: Device) -> bool:
        is_needed = self.patch.repairs_its_gate and (self.is_enabled or device.arch in self.gate)
        return self.patch.repair or is_needed

    def admits(self, spec: Spec) -> bool:
        """The kill switch, the safety guard, and the limits that the user set."""
        if self.is_disabled or self.name in process.settings.bad_tiles:
            return False
        # A repair goes on after a failure, or every later call would meet the faulty kernel.
        if self.tally.failure and not self.is_repair_on(spec.device):
            return False
        objection = self._objection(spec)
        if objection:
            self.decline(*objection)
        return not objection

    def forced(self, spec: Spec) -> Candidate | None:
        """The candidate that `ROCM_BOOST_ENABLE` runs, for a call that the patch admits."""
        if not self.is_enabled:
            return None
        if objection := self._outside_limits(spec, defaults=True):
            self.decline(*objection)
            return None
        return self._first(spec)

    def shipped(self, spec: Spec) -> Candidate | None:
        """The candidate that the shipped rule runs, for a call that the patch admits."""
        if tuned := self._upstream(spec):
            self.tally.declines.setdefault(Why.UPSTREAM, tuned)
        reason = self.outside_rule(spec)
        if spec.device.arch in self.gate and not reason:
            return self._first(spec)
        if self.patch.repair:  # A speed-up may still be measured, so its reason is not known yet.
            reason = reason or f"needed only on {architectures.describe(self.gate)}"
            self.decline(Why.NOT_CHOSEN, reason)
        return None

    def outside_rule(self, spec: Spec) -> str | None:
        """Why this card's shipped rule does not cover the call. None too if it has no rule."""
        if spec.device.arch not in self.gate:
            return None
        outside = self._outside_limits(spec, defaults=True)
        reason = self._upstream(spec) or self.implementation.rule(spec)
        return reason or (outside.reason if outside else None)

    def is_within_rule(self, spec: Spec) -> bool:
        return spec.device.arch in self.gate and not self.outside_rule(spec)

    def suits(self, spec: Spec, candidate: Candidate) -> bool:
        """Whether a candidate for one call could take the same call at other sizes."""
        values = dict(candidate.parameters)
        return not (self._objection(spec) or self.implementation.fits(spec, values))

    def could_take_unmeasured(self, spec: Spec) -> bool:
        """Whether a setting or a shipped rule could give it some call of these sizes."""
        is_on = not self.is_disabled and (self.is_enabled or spec.device.arch in self.gate)
        return is_on and not self._outside_limits(spec, defaults=True)

    def candidates(self, spec: Spec) -> list[Candidate]:
        found = (self.candidate(spec, values) for values in self.implementation.candidates(spec))
        return [candidate for candidate in found if candidate]

    def candidate(self, spec: Spec, values: Values) -> Candidate | None:
        """These values with the user's own in their place, if the result suits the call."""
        merged = {name: self.user_values.get(name, value) for name, value in values.items()}
        objection = _typed(self.implementation.fits(spec, merged))
        if not objection:
            return Candidate.of(self.name, merged)
        self.decline(*objection)
        if objection.why is Why.UNSUPPORTED and not self.implementation.fits(spec, values):
            log.warn_once(
                ("unfit", self.name),
                "ROCM_BOOST_SET: %s cannot use your values (%s); such calls stay stock",
                *(self.name, objection.reason),
            )
        return None

    def prepare(self, spec: Spec, candidate: Candidate) -> Runner:
        return self.implementation.prepare(spec, dict(candidate.parameters))

    def decline(self, why: Why, reason: str) -> None:
        if why not in self.tally.declines:
            self.tally.declines[why] = reason
            process.note_activity()
        where = (self.name, self.site.name)
        log.debug_once((*where, reason), "%s declined a call at %s: %s", *where, reason)

    def fail(self, cause: str) -> None:
        self.tally.failure = cause
        process.note_activity()
        outcome = "instead" if self.patch.repair or self.patch.repairs_its_gate else "from here on"
        if self.patch.mends_output:
            outcome += ", and its output may be wrong"
        log.warn_once(
            ("failed", self.name),
            "%s failed at %s (%s). The stock call runs %s",
            *(self.name, self.site.name, cause, outcome),
        )

    def _objection(self, spec: Spec) -> Decline | None:
        objection = _typed(self.implementation.guard(spec))
        return objection or self._outside_limits(spec, defaults=False)

    def _upstream(self, spec: Spec) -> str | None:
        return self.implementation.upstream(spec) if self.yields_to_host else None

    def _first(self, spec: Spec) -> Candidate | None:
        first = next(iter(self.implementation.candidates(spec)), None)
        return None if first is None else self.candidate(spec, first)

    def _outside_limits(self, spec: Spec, *, defaults: bool) -> Decline | None:
        for limit in self._limits:
            value = int(self.user_values.get(limit.name, limit.default if defaults else 0))
            if value and not limit.holds(spec, value):
                return Decline(Why.OUTSIDE_LIMITS, f"outside {self.name}.{limit.name}={value}")
        return None


def _typed(objection: Objection) -> Decline | None:
    if isinstance(objection, str):
        return Decline(Why.UNSUPPORTED, objection) if objection else None
    return objection
