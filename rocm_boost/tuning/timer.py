"""The one way in which a call on the GPU is timed, for trials and for `bench`."""

from __future__ import annotations

import time
from collections.abc import Callable

from rocm_boost.hardware import devices
from rocm_boost.hardware.devices import Device

clock: Callable[[], float] = time.perf_counter


def wait_for(device: Device) -> None:
    if device.is_gpu:
        devices.synchronize(device.index)


def sample(call: Callable[[], object], device: Device, repeats: int) -> float:
    """The mean seconds of `repeats` calls in a row, from an idle GPU until it is idle again."""
    wait_for(device)
    start = clock()
    for _ in range(repeats):
        call()
    wait_for(device)
    return (clock() - start) / repeats
