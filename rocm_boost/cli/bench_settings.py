"""The settings under which `bench` runs a patch, and the evidence that it ran."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

from rocm_boost import log, runtime
from rocm_boost.cli import bench_rows as rows
from rocm_boost.hardware.devices import Device
from rocm_boost.patching import ledger, states
from rocm_boost.patching.records import Patch, State
from rocm_boost.settings import Settings


def boosted(user: Settings, patch: Patch, device: Device) -> Settings:
    """Only this patch, with no trial, and with the user's parameters."""
    # A CPU gets shapes far below any limit.
    lifted = {} if device.is_gpu else {limit.name: 0 for limit in patch.limits}
    return dataclasses.replace(
        user,
        disabled=runtime.STOPPED.disabled - {patch.name},
        enabled=frozenset({patch.name}),
        values={patch.name: {**user.set_for(patch.name), **lifted}},
        tuning=False,
        problems=(),
    )


def default_states(user: Settings, patch: Patch, device: Device) -> dict[str | None, str]:
    """Each site's state on this card with no variable set. The key None has the patch's own."""
    others = frozenset(runtime.SCHEMA) - {patch.name}
    ledger.forget()
    with runtime.using(Settings(others, arch=user.arch, log=user.log, home=user.home)):
        found = states.describe(patch, [device] if device.arch else [])
    return {None: found["state"], **{site["name"]: site["state"] for site in found["sites"]}}


class Witness(logging.Filter):
    """Tells what became of the calls made while it watched."""

    def __init__(self, patch: Patch, chosen: Settings) -> None:
        super().__init__()
        self._patch, self._chosen = patch, chosen
        self._sites = [site.seam.name for site in patch.sites]
        self._level = log.logger.getEffectiveLevel()
        self._causes: list[str] = []
        ledger.forget()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Run the block boosted. Only the debug log tells why a call was declined."""
        log.forget()
        log.logger.addFilter(self)
        try:
            with runtime.using(dataclasses.replace(self._chosen, log="debug")):
                yield
                seams = filter(None, map(ledger.seams.get, self._sites))
                self._causes += [seam.reason for seam in seams if seam.state is not State.ON]
        finally:
            log.logger.setLevel(self._level)
            log.logger.removeFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if message.startswith(f"{self._patch.name} declined"):
            self._causes.append(message.partition(": ")[2])
        return record.levelno >= self._level

    @property
    def site(self) -> str | None:
        """Where the patch met the call."""
        tallies = {site: ledger.tally(self._patch.name, site) for site in self._sites}
        return next((s for s, t in tallies.items() if t.calls or t.failure or t.upstream), None)

    def objection(self) -> tuple[str, str] | None:
        """The outcome and its reason, unless the patch took the call and has not failed since."""
        if self.site is not None:
            tally = ledger.tally(self._patch.name, self.site)
            if tally.failure:
                return rows.FAILED, tally.failure
            return None if tally.calls else (rows.UPSTREAM, str(tally.upstream))
        if self._patch.name in self._chosen.bad_tiles:
            return rows.DECLINED, "ROCM_BOOST_SET gives it an invalid tile"
        return rows.DECLINED, next(iter(self._causes), "the call did not reach the patch")
