"""Asks torch about the GPUs in a child process, and goes on when one of them takes it down."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rocm_boost import installed, log
from rocm_boost.hardware import child, devices
from rocm_boost.hardware.devices import Device
from rocm_boost.installed import TorchBuild

SECONDS = 30.0
PASSED, WRONG, FAILED = "passed", "wrong", "failed"
_IMPORT, _CHECK = "importing torch", "attention on it"


@dataclass
class Probe:
    build: TorchBuild | None = None
    gpus: dict[int, Device] = field(default_factory=dict)
    attention: dict[int, str] = field(default_factory=dict)
    """How the check went on each GPU that had one."""
    launch_errors: dict[int, str] = field(default_factory=dict)
    """Why fused attention failed, on each GPU where the rest works."""
    failure: str | None = None
    """What went wrong before torch came to any one GPU."""
    timed_out: bool = False
    is_counted: bool = False
    """Whether torch said how many GPUs it has."""

    def blame(self, index: int, cause: str) -> None:
        gpu = self.gpus.get(index) or Device(index, f"GPU {index}")
        self.gpus[index] = dataclasses.replace(gpu, error=cause)


def ask(*, any_vendor: bool, check: bool, seconds: float = SECONDS) -> Probe:
    """Each step has `seconds`, and no new child starts after twice that."""
    found, deadline = Probe(), time.monotonic() + 2 * seconds
    while _ask_once(found, any_vendor, check, seconds) and time.monotonic() < deadline:
        pass
    return found


def _ask_once(found: Probe, any_vendor: bool, check: bool, seconds: float) -> bool:
    """Fill in what one child can. True if a GPU took it down, so that another must go on."""
    settled = [index for index, gpu in found.gpus.items() if gpu.error or index in found.attention]
    answers = child.answers(f"{__name__}:answer", [any_vendor, check, settled], seconds)
    step, index = _IMPORT, None
    try:
        with contextlib.closing(answers):
            for kind, *values in answers:
                if kind == "step":
                    step, index = values
                else:
                    _note(found, kind, *values)
    except child.NoChild as error:
        log.debug("could not ask torch about the GPUs: %s", error)
    except child.ChildFailed as error:
        if index is None:
            found.failure, found.timed_out = f"{step} {error}", isinstance(error, child.ChildHung)
            return False
        if step == _CHECK:
            found.attention[index] = FAILED
        found.blame(index, f"{step} {error}")
        return any(not gpu.error and i not in found.attention for i, gpu in found.gpus.items())
    return False


def _note(found: Probe, kind: str, value: Any) -> None:
    if kind == "build":
        found.build = TorchBuild(*value) if value else None
    elif kind == "count":
        found.is_counted = True
        found.gpus = {i: found.gpus.get(i) or Device(i, f"GPU {i}") for i in range(value)}
    elif kind == "gpu":
        found.gpus[value[0]] = Device(*value)
    elif kind == "launch error":
        found.attention[value[0]], found.launch_errors[value[0]] = FAILED, value[1]
    else:
        found.attention[value[0]] = PASSED if value[1] else WRONG


def answer(any_vendor: bool, check: bool, settled: list[int]) -> Iterator[tuple[object, ...]]:
    """The child's side. It names each step first, so that the parent knows what to blame."""
    import torch

    build = installed.torch_build()
    yield "build", build and dataclasses.astuple(build)
    if not (any_vendor or devices.is_rocm()):
        return
    yield "step", "starting the GPU driver", None
    count = torch.cuda.device_count()
    yield "count", count
    usable = []
    for index in range(count):
        if index not in settled:
            yield "step", "describing it", index
            gpu = devices.get(index)
            yield "gpu", dataclasses.astuple(gpu)
            usable += [] if gpu.error else [index]
    if not (check and usable):
        return
    yield "step", "loading the attention check", None
    from rocm_boost.ops import self_check

    for index in usable:
        yield "step", _CHECK, index
        try:
            outcome = self_check.of_plain_attention(f"cuda:{index}")
        except Exception as error:
            # A card that other programs have filled is not a broken one.
            if not devices.is_out_of_memory(error):
                raise
        else:
            yield "launch error" if isinstance(outcome, str) else "attention", (index, outcome)
