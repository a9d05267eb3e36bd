"""What `rocm_boost.status()` and `rocm-boost status` report. `docs/status.md` lists the keys."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rocm_boost import __version__, _hook, runtime, settings
from rocm_boost.hardware import architectures
from rocm_boost.hardware.devices import Device
from rocm_boost.patches import PATCHES
from rocm_boost.patching import states
from rocm_boost.patching.records import State, Verdict
from rocm_boost.report import advice, machine, measurements, probe, versions
from rocm_boost.report.machine import Machine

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
    stopped = None if runtime.is_running() else _STOPPED.get(hook)
    with _settings_in_view(all_off=stopped is not None):
        here = find_machine()
        idle = _why_idle(hook, here)
        patches = [states.describe(patch, here.gpus, idle, stopped) for patch in PATCHES]
        stored = measurements.describe([] if here.is_remote else here.gpus)
        found = advice.gather(advice.Findings(hook, here, patches, stored))
    return {
        "version": __version__,
        "hook": hook,
        "versions": versions.of_stack(here.build),
        "hosts": versions.of_hosts(),
        "gpus": [_gpu(gpu, here) for gpu in here.gpus],
        "variables": versions.of_variables(os.environ),
        "patches": patches,
        "measured": stored,
        "advice": [entry._asdict() for entry in found],
    }


def _hook_state() -> str:
    finder = _hook.installed()
    if finder is None:
        return "missing"
    if not finder.active:
        return "failed" if finder.failure else "deactivated"
    return "startup" if finder.ran_at_startup else "activated"


@contextlib.contextmanager
def _settings_in_view(*, all_off: bool) -> Iterator[None]:
    """Until the runtime has read the variables, lend it what it would read. Nothing is patched."""
    if runtime.is_running():
        yield
        return
    lent = runtime.read_settings()
    if all_off:  # A wrapper of ours under someone else's still obeys these.
        lent = dataclasses.replace(lent, disabled=runtime.STOPPED.disabled, enabled=frozenset())
    before, settings.current = settings.current, lent
    try:
        yield
    finally:
        if settings.current is lent:  # Another thread may have started the runtime meanwhile.
            settings.current = before


def _why_idle(hook: str, here: Machine) -> str | None:
    """Why no patch can run, if none can."""
    if here.is_remote:
        return None
    if hook == "missing" and not runtime.is_running():
        return "the import hook did not run"
    if here.failure:
        return "torch does not work here"
    if here.build is None:
        return "torch is not installed"
    if settings.current.arch:
        return None
    if not here.is_rocm:
        return f"torch is a {here.build.platform} build, not a ROCm one"
    return "torch sees no GPU" if here.torch_sees_none else None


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
