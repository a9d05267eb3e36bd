"""The GPUs that a report is about, from the best source that may be asked."""

from __future__ import annotations

import dataclasses
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rocm_boost import installed
from rocm_boost.hardware import cards, devices, kfd
from rocm_boost.hardware.devices import Device
from rocm_boost.installed import TorchBuild
from rocm_boost.report import measurements, probe
from rocm_boost.state import process
from rocm_boost.tuning import store

TORCH, KFD, SIMULATION = "torch", "kfd", "simulation"


@dataclass(frozen=True)
class Machine:
    build: TorchBuild | None
    gpus: Sequence[Device]
    """The AMD GPUs, or under `ROCM_BOOST_ARCH` whatever stands for one."""
    source: str
    nodes: Sequence[kfd.Node] = ()
    """The real cards, whatever torch makes of them."""
    attention: Mapping[int, str] = field(default_factory=dict)
    failure: str | None = None
    """How torch failed before it came to any one GPU."""
    torch_sees_none: bool = False
    is_remote: bool = False
    """The cards are another machine's, and are judged as if this software ran there on ROCm."""
    launch_errors: Mapping[int, str] = field(default_factory=dict)
    timed_out: bool = False
    """That failure was a hang, which may be mere slowness."""

    @property
    def is_rocm(self) -> bool:
        return bool(self.build and self.build.hip)

    @property
    def cards_in_use(self) -> Sequence[kfd.Node]:
        return self.nodes if self.is_remote else kfd.visible(self.nodes, os.environ)

    @property
    def runs_rocm(self) -> bool:
        """Whether ROCm would drive its cards, really or for the sake of a prediction."""
        is_simulated = self.build is not None and any(gpu.simulated_arch for gpu in self.gpus)
        return self.is_rocm or self.is_remote or is_simulated

    @property
    def card_counts(self) -> Mapping[str, int]:
        """By architecture: those that gates go by, and the real ones behind them."""
        counts = Counter(gpu.arch for gpu in self.gpus)
        counts |= Counter(gpu.real_arch for gpu in self.gpus)
        counts |= Counter(node.arch for node in self.cards_in_use)
        return {arch: count for arch, count in counts.items() if arch}

    @property
    def archs(self) -> set[str]:
        return set(self.card_counts)


def remote(folder: Path) -> Machine:
    """The cards in a copy of a KFD `nodes` folder. Raises `kfd.BadTopology`."""
    nodes = kfd.read(folder)
    return Machine(installed.torch_build(), cards.as_devices(nodes), KFD, nodes, is_remote=True)


def as_seen_here() -> Machine:
    """What this process knows without starting the GPU. A child is the last resort."""
    build, simulated = installed.torch_build(), process.settings.arch
    is_rocm = bool(build and build.hip)
    if devices.is_started() and (is_rocm or simulated):
        gpus = {gpu.index: gpu for gpu in devices.visible()}
        return _from(probe.Probe(build, gpus, is_counted=True))
    if is_rocm and not simulated and not kfd.local():
        return _from(probe.ask(any_vendor=False, check=False))
    return _from(probe.Probe())


def examined(seconds: float) -> Machine:
    """What torch says in a child process, with an attention check on each GPU."""
    build, simulated = installed.torch_build(), process.settings.arch
    is_cpu_build = build and not (build.hip or build.cuda)
    if not installed.folder("torch") or (simulated and is_cpu_build):
        return _from(probe.Probe())
    return _from(probe.ask(any_vendor=bool(simulated), check=True, seconds=seconds))


def _from(found: probe.Probe) -> Machine:
    build, nodes = found.build or installed.torch_build(), kfd.local()
    is_rocm, simulated = bool(build and build.hip), process.settings.arch
    gpus, source = list(found.gpus.values()), TORCH
    if not gpus and is_rocm and not (found.is_counted or found.failure):
        gpus, source = cards.expected(nodes), KFD
    elif not gpus and not simulated:
        gpus, source = cards.as_devices(nodes), KFD
    if simulated and not gpus:
        gpus, source = [Device(devices.CPU, "CPU")], SIMULATION
    gpus = [dataclasses.replace(gpu, simulated_arch=simulated) for gpu in gpus]
    if source != TORCH and not found.is_counted:
        gpus = [_as_stored(gpu) for gpu in gpus]
    sees_none = is_rocm and found.is_counted and not found.gpus
    findings = (found.attention, found.failure, sees_none)
    return Machine(
        build,
        gpus,
        source,
        nodes,
        *findings,
        launch_errors=found.launch_errors,
        timed_out=found.timed_out,
    )


def _as_stored(gpu: Device) -> Device:
    """Results are kept under torch's name for a card, which only they can tell us for now."""
    for stack in dict.fromkeys(key.stack for key in store.current().all()):
        if stack.simulated_arch == gpu.simulated_arch and (
            stack.arch == gpu.real_arch or not gpu.is_gpu
        ):
            index = max(gpu.index, 0)
            named = Device(index, stack.gpu, stack.arch, stack.compute_units, gpu.simulated_arch)
            if measurements.holding_for([named]):
                return named
    return gpu
