"""Turns this process's counts into a record.

It runs beside the program, so it calls no torch, and copies each dictionary in one step.
"""

from __future__ import annotations

import re
import time
from collections.abc import Collection, Iterator

from rocm_boost import registry
from rocm_boost.dispatch.patch import SPEED_UP, SUPPORT, Patch
from rocm_boost.hardware.devices import Device
from rocm_boost.patches import PATCHES
from rocm_boost.runs.record import PatchUse, Record
from rocm_boost.state import Tally, process
from rocm_boost.tuning import conditions
from rocm_boost.verdicts import State, Why

_MAX_REASON = 200
_FOLDERS = re.compile(r"(?<![\w.])(?:[A-Za-z]:)?[\\/][^'\":]*[\\/]")
_DECLINES = (Why.LOST, Why.NOT_CHOSEN, Why.UPSTREAM, Why.NOT_NOW, Why.UNSUPPORTED, *Why)
"""Those that explain the most come first."""


def take(program: str, started: float, gpus: Collection[Device], *, ended: bool) -> Record:
    uses = (_use(patch, gpus) for patch in PATCHES if patch.kind != SUPPORT)
    obstacles: dict[str, str] = {}
    for kind, reason in _obstacles(gpus):
        obstacles.setdefault(kind, _line(reason))
    return Record(
        program,
        round(started, 3),
        round(time.time(), 3),
        ended,
        tuple(sorted({str(gpu.arch) for gpu in gpus})),
        any(gpu.simulated_arch for gpu in gpus),
        round(process.measuring_seconds, 3),
        tuple(sorted(process.settings.disabled)),
        tuple(use for use in uses if use.applied or use.failure or use.reason),
        obstacles,
    )


def _use(patch: Patch, gpus: Collection[Device]) -> PatchUse:
    tallies, variable = _tallies(patch), process.variables.get(patch.name)
    calls = sum(tally.calls for tally in tallies)
    applied = bool(calls or (variable and variable.state is State.ON))
    speedup = max((tally.best_speedup for tally in tallies), default=0)
    reason = _main_decline(patch) or _unrecognised(patch) or (variable and variable.reason)
    return PatchUse(
        patch.name,
        patch.kind_on(gpus),
        applied,
        calls,
        sum(tally.graph_calls for tally in tallies),
        sum(tally.estimated_calls for tally in tallies),
        round(sum(tally.saved_seconds for tally in tallies), 6),
        round(speedup, 2) if calls and speedup else None,
        next(map(_line, _failures(patch)), None),
        _line(reason) if reason and not applied else None,
    )


def _tallies(patch: Patch) -> list[Tally]:
    return [tally for (name, _), tally in process.tallies.copy().items() if name == patch.name]


def _failures(patch: Patch) -> Iterator[str]:
    yield from (tally.failure for tally in _tallies(patch) if tally.failure)
    sites = (process.sites.get(site.name) for site in registry.sites_of(patch))
    for verdict in (*sites, process.variables.get(patch.name)):
        if verdict and verdict.state is State.FAILED:
            yield verdict.reason


def _main_decline(patch: Patch) -> str | None:
    declines = {
        why: text for tally in _tallies(patch) for why, text in tally.declines.copy().items()
    }
    return next((declines[why] for why in _DECLINES if why in declines), None)


def _unrecognised(patch: Patch) -> str | None:
    for site in registry.sites_of(patch):
        if (verdict := process.sites.get(site.name)) and verdict.state is State.UNSUPPORTED:
            return f"{site.name} is not recognised ({verdict.reason})"
    return None


def _obstacles(gpus: Collection[Device]) -> Iterator[tuple[str, str]]:
    """Why calls got no speed-up, each with its kind in `record.OBSTACLES`."""
    # Without trials some sites are never installed, so no call would say this.
    if gpus and not any(map(conditions.are_on, gpus)):
        yield "not_chosen", str(conditions.why_off(next(iter(gpus))))
    for why, (site, reason) in process.obstacles.copy().items():
        yield why.name.lower(), f"a call at {site}: {reason}"
    for key, wait in process.trial_waits.copy().items():
        if wait.cause:
            yield "postponed", f"no trial ran at {key.site}, as {wait.cause}"
    for patch in (patch for patch in PATCHES if patch.kind == SPEED_UP):
        if unrecognised := _unrecognised(patch):
            yield "unrecognised", unrecognised
        # A single patch's own reason adds little to one that holds for them all.
        if not process.obstacles and (decline := _main_decline(patch)):
            yield "declined", f"{patch.name}: {decline}"


def _line(text: str) -> str:
    """Without the folders that an error may name. ASCII, so that its bytes have a bound too."""
    printable = "".join(filter(str.isprintable, " ".join(_FOLDERS.sub("", text).split())))
    return printable.encode("ascii", "backslashreplace").decode()[:_MAX_REASON]
