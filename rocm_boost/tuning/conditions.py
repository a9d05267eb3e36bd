"""When a trial may run: on which cards, at which moments, and for how long."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from rocm_boost import settings
from rocm_boost.hardware import architectures, devices
from rocm_boost.hardware.devices import Device
from rocm_boost.state import process
from rocm_boost.tuning import locks, store, timer
from rocm_boost.tuning.results import Result
from rocm_boost.tuning.trial_call import TrialSpec

DEFAULT_ARCHS = architectures.RDNA3_PLUS | {"gfx1250"}
SECONDS = 10.0
TOTAL_SECONDS = 60.0
_WARM_UP_SHARE = 0.5
_SAMPLE_SHARE = 0.25
_PATIENCE = 3 * SECONDS
_COMPARISON_BYTES = 64 * 2**20


class Postponed(Exception):
    """No trial on this call, but a later one may do."""


class OutOfTime(Postponed):
    """No trial in this process, but another may do."""


def are_on(device: Device) -> bool:
    """Whether new trials run for this architecture. A call on the CPU never gets one."""
    chosen = process.settings
    if settings.TRIAL in chosen.disabled:
        return False
    return device.arch in DEFAULT_ARCHS or (chosen.tuning and device.arch is not None)


def why_off(device: Device) -> str | None:
    if settings.TRIAL in process.settings.disabled:
        return "trials are disabled"
    if not are_on(device):
        return f"{device.arch or device.name} gets trials only under `rocm-boost tune`"
    return None


def is_search(result: Result) -> bool:
    """`tune` races every candidate again where only ordinary trials have run."""
    return process.settings.tuning and not result.tuned


def _limit(name: str, default: float) -> float:
    chosen = process.settings
    return float(chosen.set_for(settings.TRIAL).get(name, "inf" if chosen.tuning else default))


def seconds_per_trial() -> float:
    return _limit("seconds", SECONDS)


def time_is_left(site: str = "", *, is_sampled: bool = False, beyond: float = 0.0) -> bool:
    """A graph keeps its choice for good, so in its warm-up each site has time of its own.

    So have trials on samples: a VAE runs last, when the denoiser may have spent all the rest.
    `beyond` is time that is spent, and not counted yet.
    """
    total = _limit("total_seconds", TOTAL_SECONDS)
    if process.thread.is_warming_up:
        return process.warm_up_seconds[site] + beyond < total * _WARM_UP_SHARE
    if is_sampled:
        return process.sample_seconds + beyond < total * _SAMPLE_SHARE
    return process.trial_seconds + beyond - sum(process.warm_up_seconds.values()) < total


def spend(seconds: float, site: str = "", *, is_sampled: bool = False, repaid: float = 0) -> None:
    """`repaid` is what the trial's winner saves at once, which no limit counts."""
    process.measuring_seconds += seconds
    process.note_activity()
    seconds = max(seconds - repaid, 0)
    if is_sampled and not process.thread.is_warming_up:
        process.sample_seconds += seconds
        return
    process.trial_seconds += seconds
    if process.thread.is_warming_up:
        process.warm_up_seconds[site] += seconds


def has_room_for(spec: TrialSpec, *, copies: int) -> bool:
    return copies * spec.nbytes + _COMPARISON_BYTES <= devices.free_memory(spec.device.index)


@contextlib.contextmanager
def warm_up_for_graph(*, is_on: bool = True) -> Iterator[None]:
    """Says whether the calls that this thread makes meanwhile are about to be captured."""
    before, process.thread.is_warming_up = process.thread.is_warming_up, is_on
    try:
        yield
    finally:
        process.thread.is_warming_up = before


def is_replayed() -> bool:
    """Whether a call that is made now is for a graph."""
    return process.thread.is_warming_up or devices.is_capturing()


@contextlib.contextmanager
def paused(reason: str) -> Iterator[None]:
    process.trial_pauses.append(reason)
    try:
        yield
    finally:
        resume(reason)


def resume(reason: str) -> None:
    """End a pause, if it is still on."""
    with contextlib.suppress(ValueError):
        process.trial_pauses.remove(reason)


def is_paused() -> bool:
    return bool(process.trial_pauses)


def bad_moment(*, despite_pause: bool = False) -> str | None:
    """Why no trial may run just now. Cheap, and never waits for the GPU."""
    if process.trial_pauses and not despite_pause:
        return process.trial_pauses[-1]
    if process.trial_lock.locked() and not despite_pause:  # Its stock call may reach another site.
        return "another trial is running on this GPU"
    if sys.modules["torch"].are_deterministic_algorithms_enabled():
        return "torch is in deterministic mode"
    if devices.is_capturing():
        return "a graph is being captured"
    return None


@contextlib.contextmanager
def turn_on(device: Device, site: str) -> Iterator[bool]:
    """`sole_use` for a trial. Before a capture it waits, or a rank would freeze the stock call."""
    with contextlib.ExitStack() as held:
        if process.thread.is_warming_up:
            timer.wait_for(device)  # So that the lock's holder waits for no other rank's work.
            start = timer.clock()
            alone = held.enter_context(sole_use(device, seconds=_PATIENCE))
            spend(timer.clock() - start, site)
        else:
            alone = held.enter_context(sole_use(device))
        yield alone


@contextlib.contextmanager
def sole_use(device: Device, seconds: float = 0) -> Iterator[bool]:
    """Yield whether we alone are timing this card, having waited so long at most.

    Cards of one model share a lock, because they share results: its holder knows that a candidate
    still recorded as running belongs to a process that has died.
    """
    name = f"rocm-boost-{re.sub('[^A-Za-z0-9]+', '-', device.name)[:80]}.lock"
    with contextlib.ExitStack() as held:
        alone = process.trial_lock.acquire(blocking=False)
        try:
            if alone:
                held.callback(process.trial_lock.release)
                for folder in _lock_folders():
                    held.enter_context(locks.held(folder / name, seconds))
        except locks.Busy:
            alone = False
        yield alone


def _lock_folders() -> list[Path]:
    """Containers may share only the store's folder, and users only the temporary one."""
    folders = (store.current().folder, locks.temporary_folder())
    return list(dict.fromkeys(Path(os.path.realpath(folder)) for folder in folders if folder))
