"""The output, peak memory and time of each of a few ways of doing one job."""

from __future__ import annotations

import contextlib
import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rocm_boost.bench import stopwatch
from rocm_boost.hardware import devices
from rocm_boost.patches import PATCHES
from rocm_boost.state import process

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass
class Measurement:
    output: Tensor | None = None
    """On the CPU, or None if the way ran out of memory."""
    timing: stopwatch.Time = stopwatch.Time(0, 0)  # noqa: RUF009 - A tuple.
    peak_bytes: int = 0
    """The most that a run held beyond what was there before it, its output included."""
    calls: dict[str, int] = field(default_factory=dict)
    """Boosted calls in one run, by patch."""

    @property
    def time(self) -> str:
        return f"{self.timing.ms:.1f} ms (spread {self.timing.spread:.0%})"

    @property
    def patches(self) -> str:
        return ", ".join(f"{name} {count}" for name, count in self.calls.items()) or "none"


def hardware() -> str:
    if DEVICE == "cpu":
        return f"CPU ({platform.machine()}), torch {torch.__version__}: outputs are checked only"
    card = torch.cuda.get_device_properties(0)
    return f"{card.name}, {card.total_memory / 2**30:.0f} GiB, torch {torch.__version__}"


def measure(
    job: Callable[[], Tensor], ways: Mapping[str, stopwatch.Switch]
) -> dict[str, Measurement]:
    """Run `job` inside each way's context. Those that fit in memory are then timed in turns."""
    device = devices.get(0 if DEVICE == "cuda" else devices.CPU)
    results = {name: Measurement() for name in ways}
    for name, way in ways.items():
        with contextlib.suppress(torch.OutOfMemoryError), way():
            job()  # Any trial or compilation.
            before = {patch.name: process.calls(patch.name) for patch in PATCHES}
            output = job().cpu()
            calls = {n: process.calls(n) - c for n, c in before.items() if process.calls(n) > c}
            peak = stopwatch.peak_mib(job, device) * 2**20 if device.is_gpu else 0
            results[name] = Measurement(output, peak_bytes=int(peak), calls=calls)
    fitting = {name: way for name, way in ways.items() if results[name].output is not None}
    for name, timing in stopwatch.interleave(job, fitting, device).items():
        results[name].timing = timing
    return results
