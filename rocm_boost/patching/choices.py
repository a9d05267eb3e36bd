"""Which patches could take a call, and with which parameters."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rocm_boost import log, settings
from rocm_boost.hardware import architectures
from rocm_boost.patching import ledger
from rocm_boost.patching.records import Facts, Moot, Patch, Site, Upstream, Values
from rocm_boost.tuning.results import Way
from rocm_boost.tuning.trial import Runner


@dataclass(frozen=True)
class Member:
    """A patch at one seam."""

    patch: Patch
    site: Site[Any]

    @property
    def tally(self) -> ledger.Tally:
        return ledger.tally(self.patch.name, self.site.seam.name)

    @property
    def is_enabled(self) -> bool:
        return self.patch.name in settings.current.enabled

    @property
    def user_values(self) -> Values:
        return settings.current.set_for(self.patch.name)

    def decline(self, cause: str) -> None:
        where = (self.patch.name, self.site.seam.name)
        log.debug_once((*where, cause), "%s declined a call at %s: %s", *where, cause)
        if isinstance(cause, Upstream):
            self.tally.upstream = cause

    def fail(self, cause: str) -> None:
        self.tally.failure = cause
        outcome = "instead" if self.patch.repair else "from here on"
        if self.patch.mends_output:
            outcome += ", and its output may be wrong"
        log.warn_once(
            ("failed", self.patch.name),
            "%s failed at %s (%s). The stock call runs %s",
            *(self.patch.name, self.site.seam.name, cause, outcome),
        )

    def admits(self, facts: Facts) -> bool:
        """The kill switch, the safety guard, and the limits that the user set."""
        name, chosen = self.patch.name, settings.current
        if name in chosen.disabled or name in chosen.bad_tiles:
            return False
        # One odd call must not leave every later one to the faulty kernel.
        if self.tally.failure and not self.patch.repair:
            return False
        cause = self.site.guard(facts)
        if isinstance(cause, Upstream) and self._has_own_tile():
            cause = None
        cause = cause or self._beyond_limits(facts, defaults=False)
        if cause:
            self.decline(cause)
        return not cause

    def covers(self, facts: Facts) -> bool:
        """Whether a call of these sizes could be the patch's without a measurement."""
        if self.patch.name in settings.current.disabled:
            return False
        is_on = self.is_enabled or facts.device.arch in self.site.gate
        return is_on and not self._beyond_limits(facts, defaults=True)

    def forced(self, facts: Facts) -> Choice | None:
        """What `ROCM_BOOST_ENABLE` makes of a call that the patch admits."""
        if not self.is_enabled:
            return None
        if cause := self._beyond_limits(facts, defaults=True):
            self.decline(cause)
            return None
        return self._first(facts)

    def shipped(self, facts: Facts) -> Choice | None:
        """What the shipped rule makes of a call that the patch admits."""
        cause = self.outside_rule(facts)
        if facts.device.arch in self.site.gate and not cause:
            return self._first(facts)
        if self.patch.repair:  # A speed-up may still be measured, so its cause is not known yet.
            self.decline(cause or f"needed only on {architectures.describe(self.site.gate)}")
        return None

    def outside_rule(self, facts: Facts) -> str | None:
        """Why this card's shipped rule does not cover the call. None too if it has no rule."""
        if facts.device.arch not in self.site.gate:
            return None
        return self.site.rule(facts) or self._beyond_limits(facts, defaults=True)

    def pass_over(self, facts: Facts, taker: Choice | None, unmeasured: str = "") -> None:
        """Log why a speed-up that admits the call does not get it."""
        if taker is None:
            self.decline(", and ".join(filter(None, (self.outside_rule(facts), unmeasured))))
        elif taker.member is not self:
            self.decline(f"{taker.member.patch.name} takes it")

    def candidates(self, facts: Facts) -> list[Choice]:
        found = (self.choose(facts, values) for values in self.site.candidates(facts))
        return [choice for choice in found if choice]

    def choose(self, facts: Facts, values: Values) -> Choice | None:
        """These values under the user's own, if they are valid for the call."""
        merged = {name: self.user_values.get(name, value) for name, value in values.items()}
        cause = self.site.fits(facts, merged)
        if not cause:
            return Choice(self, facts, merged)
        if isinstance(cause, Moot) or self.site.fits(facts, values):
            self.decline(cause)
        else:
            log.warn_once(
                ("unfit", self.patch.name),
                "ROCM_BOOST_SET: %s cannot use your values (%s); such calls stay stock",
                *(self.patch.name, cause),
            )
        return None

    def _first(self, facts: Facts) -> Choice | None:
        first = next(iter(self.site.candidates(facts)), None)
        return None if first is None else self.choose(facts, first)

    def _has_own_tile(self) -> bool:
        return any(p.tile and p.name in self.user_values for p in self.patch.parameters)

    def _beyond_limits(self, facts: Facts, *, defaults: bool) -> str | None:
        for limit in self.patch.limits:
            value = int(self.user_values.get(limit.name, limit.default if defaults else 0))
            if value and not limit.holds(facts, value):
                return f"outside {self.patch.name}.{limit.name}={value}"
        return None


@dataclass(frozen=True)
class Choice:
    """A patch with its parameters, ready to take a call."""

    member: Member
    facts: Facts
    values: Values

    @property
    def way(self) -> Way:
        return Way.of(self.member.patch.name, self.values)

    def prepare(self) -> Runner:
        return self.member.site.prepare(self.facts, self.values)


def interleave(groups: Iterable[Sequence[Choice]]) -> dict[Way, Choice]:
    """Each patch's best candidate, then each one's second best, and so on, without repeats."""
    ordered = itertools.chain.from_iterable(itertools.zip_longest(*groups))
    return {choice.way: choice for choice in ordered if choice}
