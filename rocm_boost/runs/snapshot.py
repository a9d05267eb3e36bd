"""Turns this process's counts into a record. It runs beside the program, and calls no torch."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator

from rocm_boost import registry
from rocm_boost.dispatch.patch import SPEED_UP, SUPPORT, Patch
from rocm_boost.hardware.devices import Device
from rocm_boost.patches import PATCHES
from rocm_boost.runs.record import OBSTACLES, PatchUse, Record
from rocm_boost.state import Tally, process
from rocm_boost.verdicts import State

_MAX_REASON = 200


def take(program: str, started: float, gpus: Collection[Device], *, ended: bool) -> Record:
    # Each dictionary is copied in one step, because the program may be adding to it.
    uses: list[PatchUse] = []
    obstacles: dict[str, str] = {}
    for patch in PATCHES:
        met = sorted(_obstacles(patch), key=lambda each: OBSTACLES.index(each[0]))
        use = _use(patch, gpus, met[0][1] if met else None)
        if patch.kind != SUPPORT and (use.applied or use.reason):
            uses.append(use)
        for kind, reason in met:
            # Nearly every call needs no repair, which explains nothing.
            if patch.kind == SPEED_UP or kind == "failed":
                text = f"{patch.name}: {reason}"
                obstacles[kind] = min(obstacles.get(kind, text), text, key=len)
    return Record(
        program,
        round(started, 3),
        round(time.time(), 3),
        ended,
        tuple(sorted({str(gpu.arch) for gpu in gpus})),
        any(gpu.simulated_arch for gpu in gpus),
        round(process.measuring_seconds, 3),
        tuple(sorted(process.settings.disabled)),
        tuple(uses),
        obstacles,
    )


def _tallies(patch: Patch) -> list[Tally]:
    return [tally for (name, _), tally in process.tallies.copy().items() if name == patch.name]


def _use(patch: Patch, gpus: Collection[Device], reason: str | None) -> PatchUse:
    tallies, variable = _tallies(patch), process.variables.get(patch.name)
    calls = sum(tally.calls for tally in tallies)
    applied = bool(calls or (variable and variable.state is State.ON))
    speedup = max((tally.best_speedup for tally in tallies), default=0)
    return PatchUse(
        patch.name,
        patch.kind_on(gpus),
        applied,
        calls,
        sum(tally.graph_calls for tally in tallies),
        sum(tally.estimated_calls for tally in tallies),
        round(sum(tally.saved_seconds for tally in tallies), 6),
        round(speedup, 2) if calls and speedup else None,
        next(_failures(patch), None),
        None if applied else reason or (variable and _line(variable.reason)),
    )


def _failures(patch: Patch) -> Iterator[str]:
    yield from (_line(tally.failure) for tally in _tallies(patch) if tally.failure)
    sites = (process.sites.get(site.name) for site in registry.sites_of(patch))
    for verdict in (*sites, process.variables.get(patch.name)):
        if verdict and verdict.state is State.FAILED:
            yield _line(verdict.reason)


def _obstacles(patch: Patch) -> Iterator[tuple[str, str]]:
    for cause in _failures(patch):
        yield "failed", f"it failed ({cause})"
    for tally in _tallies(patch):
        for why, reason in tally.declines.copy().items():
            yield why.name.lower(), _line(reason)
    waits = {key.site: wait.cause for key, wait in process.trial_waits.copy().items() if wait.cause}
    for site in registry.sites_of(patch):
        verdict = process.sites.get(site.name)
        if verdict and verdict.state is State.UNSUPPORTED:
            yield "unrecognised", _line(f"{site.name} is not recognised ({verdict.reason})")
        if site.name in waits and not patch.repair and patch.name not in process.settings.disabled:
            yield "postponed", _line(f"no trial ran, as {waits[site.name]}")


def _line(text: str) -> str:
    """ASCII, so that its size in the file has a bound too."""
    printable = "".join(filter(str.isprintable, " ".join(text.split())))
    return printable.encode("ascii", "backslashreplace").decode()[:_MAX_REASON]
