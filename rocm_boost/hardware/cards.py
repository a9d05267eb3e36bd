"""Which GPUs a process has, for code that must not be the one to start them."""

from __future__ import annotations

import os
from collections.abc import Sequence

from rocm_boost.hardware import devices, kfd
from rocm_boost.hardware.devices import Device
from rocm_boost.state import process


def at(index: int) -> Device | None:
    """torch's GPU of this number. None if there is none, or if only starting it would tell."""
    if process.settings.arch:
        return devices.get(devices.CPU)
    gpus = devices.visible() if devices.is_started() else expected(kfd.local())
    return next((gpu for gpu in gpus if gpu.index == index), None)


def expected(nodes: Sequence[kfd.Node]) -> list[Device]:
    """What torch is going to make of the driver's list, under this process's variables."""
    override = kfd.overridden_arch(os.environ.get(kfd.OVERRIDE, ""))
    return as_devices(kfd.visible(nodes, os.environ), override)


def as_devices(nodes: Sequence[kfd.Node], arch: str | None = None) -> list[Device]:
    return [
        Device(index, f"KFD node {node.number}", arch or node.arch)
        for index, node in enumerate(nodes)
    ]
