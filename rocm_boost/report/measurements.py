"""What the store holds for this machine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rocm_boost.hardware.devices import Device
from rocm_boost.hosts import HOSTS
from rocm_boost.tuning import conditions, crashes, results, store
from rocm_boost.tuning.files import StoreError
from rocm_boost.tuning.results import STOCK, Result, Stack


def holding_for(gpus: Sequence[Device]) -> list[Result]:
    """The stored results that hold for these GPUs and the software installed now."""
    stored = store.current().all().values()
    named = {result.key.stack.host_name for result in stored}
    releases = [host.release() for host in HOSTS if host.name in named]
    stacks = {Stack.of(gpu, release) for gpu in gpus for release in releases}
    return [result for result in stored if result.key.stack in stacks]


def describe(gpus: Sequence[Device]) -> dict[str, Any]:
    kept = store.current()
    path = error = None
    try:
        path = str(kept.path)
        kept.load()
        if any(map(conditions.are_on, gpus)):
            kept.check_writable()
    except StoreError as problem:
        error = str(problem)
    found = holding_for(gpus)
    dead = _left_behind(gpus) if not error and any(map(crashes.suspect, found)) else []
    return {"path": path, "error": error, "results": [_entry(r, r in dead) for r in found]}


def _left_behind(gpus: Sequence[Device]) -> list[Result]:
    """Results with a candidate recorded as running, though no process is timing their card."""
    found = []
    for gpu in gpus:
        with conditions.sole_use(gpu) as alone:
            if alone:
                found += [result for result in holding_for([gpu]) if crashes.suspect(result)]
    return found


def _entry(result: Result, is_left_behind: bool) -> dict[str, Any]:
    result = crashes.with_crash_noted(result) if is_left_behind else result
    before, after = result.ms(STOCK), result.ms(result.choice)
    return {
        "site": result.key.site,
        "shape": result.key.label,
        "choice": None if result.choice is None else str(result.choice),
        "patch": result.choice.patch if result.choice and result.choice != STOCK else None,
        "speedup": round(before / after, 2) if before and after else None,
        "final": not result.is_open,
        "crashed": [str(t.candidate) for t in result.timings if t.outcome == results.CRASHED],
    }
