"""When a trial may run: on which cards, at which moments, and for how long."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rocm_boost import settings
from rocm_boost.hardware import architectures, devices
from rocm_boost.hardware.devices import Device
from rocm_boost.state import process
from rocm_boost.tuning import store

DEFAULT_ARCHS = architectures.RDNA3_PLUS | {"gfx1250"}
SECONDS = 10.0
TOTAL_SECONDS = 60.0


def are_on(device: Device) -> bool:
    """Whether new trials run for this architecture. A call on the CPU never gets one."""
    chosen = process.settings
    if settings.TRIAL in chosen.disabled:
        return False
    return device.arch in DEFAULT_ARCHS or (chosen.tuning and device.arch is not None)


def _limit(name: str, default: float) -> float:
    chosen = process.settings
    return float(chosen.set_for(settings.TRIAL).get(name, "inf" if chosen.tuning else default))


def seconds_per_trial() -> float:
    return _limit("seconds", SECONDS)


def time_is_left() -> bool:
    return process.trial_seconds < _limit("total_seconds", TOTAL_SECONDS)


def spend(seconds: float) -> None:
    process.trial_seconds += seconds


@contextlib.contextmanager
def paused(reason: str) -> Iterator[None]:
    process.trial_pauses.append(reason)
    try:
        yield
    finally:
        process.trial_pauses.remove(reason)


def is_paused() -> bool:
    return bool(process.trial_pauses)


def bad_moment(*, despite_pause: bool = False) -> str | None:
    """Why no trial may run just now. Cheap, and never waits for the GPU."""
    if process.trial_pauses and not despite_pause:
        return process.trial_pauses[-1]
    if sys.modules["torch"].are_deterministic_algorithms_enabled():
        return "torch is in deterministic mode"
    if devices.is_capturing():
        return "a graph is being captured"
    return None


@contextlib.contextmanager
def sole_use(device: Device) -> Iterator[bool]:
    """Yield whether we alone are timing this card. Never waits.

    Cards of one model share a lock, because they share results: its holder knows that a candidate
    still recorded as running belongs to a process that has died.
    """
    from filelock import FileLock, Timeout

    name = f"rocm-boost-{re.sub('[^A-Za-z0-9]+', '-', device.name)[:80]}.lock"
    with contextlib.ExitStack() as held:
        alone = process.trial_lock.acquire(blocking=False)
        if alone:
            held.callback(process.trial_lock.release)
        # Containers may share only the store's folder, and users only the temporary one.
        for folder in _lock_folders() if alone else ():
            try:
                folder.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(folder / name, timeout=0, mode=0o666))
            except Timeout:
                alone = False
                break
            except (OSError, ValueError, NotImplementedError):
                continue  # A read-only folder must not stop trials.
        yield alone


def _lock_folders() -> list[Path]:
    folders = [store.current().folder]
    with contextlib.suppress(OSError):
        folders.append(Path(tempfile.gettempdir()))
    return list(dict.fromkeys(Path(os.path.realpath(folder)) for folder in folders if folder))
