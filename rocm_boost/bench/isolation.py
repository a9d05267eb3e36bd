"""The settings under which `bench` runs one patch alone, and the evidence that it ran."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

from rocm_boost import registry, runtime
from rocm_boost.bench import rows
from rocm_boost.dispatch.patch import Patch
from rocm_boost.hardware.devices import Device
from rocm_boost.report import states
from rocm_boost.settings import Settings
from rocm_boost.state import process
from rocm_boost.verdicts import State, Why


def boosted(user: Settings, patch: Patch, device: Device) -> Settings:
    """Only this patch, with no trial, and with the user's parameters."""
    # A CPU gets shapes far below any limit.
    lifted = {} if device.is_gpu else {limit.name: 0 for limit in patch.limits}
    return dataclasses.replace(
        user,
        disabled=(runtime.STOPPED.disabled | user.disabled) - {patch.name},
        enabled=frozenset({patch.name}),
        values={patch.name: {**user.set_for(patch.name), **lifted}},
        tuning=False,
        problems=(),
    )


def default_states(user: Settings, patch: Patch, device: Device) -> dict[str | None, str]:
    """Each site's state on this card with no variable set. The key None has the patch's own."""
    others = frozenset(runtime.SCHEMA.parameters) - {patch.name}
    process.forget_outcomes()
    with runtime.using(Settings(others, arch=user.arch, log=user.log, home=user.home)):
        found = states.describe(patch, [device] if device.arch else [])
    return {None: found["state"], **{site["name"]: site["state"] for site in found["sites"]}}


class Evidence:
    """Tells what became of the calls that were made while it was collecting."""

    def __init__(self, patch: Patch, chosen: Settings) -> None:
        self._patch, self._chosen = patch, chosen
        process.forget_outcomes()
        sites = registry.sites_of(patch)
        self._tallies = {site.name: process.tally(patch.name, site.name) for site in sites}
        self._not_installed: list[str] = []

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Run the block boosted."""
        with runtime.using(self._chosen):
            yield
            verdicts = filter(None, map(process.sites.get, self._tallies))
            self._not_installed += [v.reason for v in verdicts if v.state is not State.ON]

    @property
    def site(self) -> str | None:
        """Where the patch met the call."""
        met = (
            site
            for site, tally in self._tallies.items()
            if tally.calls or tally.failure or Why.UPSTREAM in tally.declines
        )
        return next(met, None)

    def objection(self) -> tuple[str, str] | None:
        """The outcome and its reason, unless the patch took the call and has not failed since."""
        if self.site is not None:
            tally = self._tallies[self.site]
            if tally.failure:
                return rows.FAILED, tally.failure
            return None if tally.calls else (rows.UPSTREAM, tally.declines[Why.UPSTREAM])
        if self._patch.name in self._chosen.bad_tiles:
            return rows.DECLINED, "ROCM_BOOST_SET gives it an invalid tile"
        declines = (
            reason for tally in self._tallies.values() for reason in tally.declines.values()
        )
        return rows.DECLINED, [*declines, *self._not_installed, "the call did not reach the patch"][
            0
        ]
