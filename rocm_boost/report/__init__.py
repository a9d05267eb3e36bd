"""What `rocm_boost.status()` and `rocm-boost status` report. `docs/status.md` lists the keys."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rocm_boost import import_hook, runtime
from rocm_boost.hardware import architectures
from rocm_boost.hardware.devices import Device
from rocm_boost.patches import PATCHES
from rocm_boost.report import advice, idleness, machine, measurements, probe, runs, states, versions
from rocm_boost.report.machine import Machine
from rocm_boost.state import process
from rocm_boost.verdicts import State, Verdict

_STOPPED = {
    "deactivated": Verdict(State.DISABLED, "rocm_boost.deactivate() was called"),
    "failed": Verdict(State.OFF, "rocm-boost stopped after an error"),
}


def describe_process() -> dict[str, Any]:
    """This process as it is. Imports neither torch nor a host, and switches nothing on."""
    return _describe(machine.as_seen_here)


def examine(kfd: Path | None = None, seconds: float = probe.SECONDS) -> dict[str, Any]:
    """The same with the GPUs put to the test, or for the cards in a copy of KFD's `nodes`."""
    if kfd is None:
        return _describe(functools.partial(machine.examined, seconds))
    return _describe(functools.partial(machine.remote, kfd))


def _describe(find_machine: Callable[[], Machine]) -> dict[str, Any]:
    hook = _hook_state()
    stopped = None if process.is_running else _STOPPED.get(hook)
    runtime.read_settings_if_idle()
    here = find_machine()
    idle = idleness.of(hook, here)
    cause = idle and idle.cause
    patches = [states.describe(patch, here.gpus, cause, stopped) for patch in PATCHES]
    stored = measurements.describe([] if here.is_remote else here.gpus)
    found = advice.gather(advice.Findings(hook, here, patches, stored))
    return {
        "hook": hook,
        "idle": idle and idle._asdict(),
        "versions": versions.of_stack(here.build),
        "hosts": versions.of_hosts(),
        "gpus": [_gpu(gpu, here) for gpu in here.gpus],
        "variables": versions.of_variables(os.environ),
        "patches": patches,
        "measured": stored,
        **runs.describe(is_remote=here.is_remote),
        "advice": [entry._asdict() for entry in found],
    }


def _hook_state() -> str:
    finder = import_hook.finder()
    if finder is None:
        return "missing"
    if not finder.active:
        return "failed" if finder.failure else "deactivated"
    return "startup" if finder.ran_at_startup else "activated"


def _gpu(gpu: Device, here: Machine) -> dict[str, Any]:
    return {
        "index": gpu.index if gpu.is_gpu else None,
        "name": gpu.name,
        "arch": gpu.arch,
        "family": architectures.family(gpu.arch),
        "simulated": gpu.simulated_arch is not None,
        "source": here.source,
        "attention": here.attention.get(gpu.index),
        "error": gpu.error,
    }
