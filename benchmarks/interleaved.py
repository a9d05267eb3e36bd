"""Time a few ways of doing one job in turns, so that a drifting clock treats them alike."""

from __future__ import annotations

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rocm_boost.patches import PATCHES
from rocm_boost.state import process

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass
class Measurement:
    output: Tensor | None = None
    """On the CPU, or None if the way ran out of memory."""
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    """The most that a run held beyond what was there before it, its output included."""
    calls: dict[str, int] = field(default_factory=dict)
    """Boosted calls in one run, by patch."""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def time(self) -> str:
        low, high = min(self.seconds), max(self.seconds)
        return f"{self.median * 1e3:.1f} ms ({low * 1e3:.1f} to {high * 1e3:.1f})"

    @property
    def patches(self) -> str:
        return ", ".join(f"{name} {count}" for name, count in self.calls.items()) or "none"


def hardware() -> str:
    if DEVICE == "cpu":
        return f"CPU ({platform.machine()}), torch {torch.__version__}: outputs are checked only"
    card = torch.cuda.get_device_properties(0)
    return f"{card.name}, {card.total_memory / 2**30:.0f} GiB, torch {torch.__version__}"


def measure(
    job: Callable[[], Tensor],
    ways: Mapping[str, Callable[[], AbstractContextManager[object]]],
    rounds: int,
) -> dict[str, Measurement]:
    """Run `job` inside each way's context, `rounds` times over."""
    results = {name: Measurement() for name in ways}
    running = list(ways)
    for _ in range(rounds):
        for name in list(running):
            try:
                with ways[name]():
                    job()  # Entering a way drops its plans, so each round warms up anew.
                    _run_once(job, results[name])
            except torch.OutOfMemoryError:
                results[name] = Measurement()
                running.remove(name)
        running.reverse()
    return results


def _run_once(job: Callable[[], Tensor], result: Measurement) -> None:
    ledger.zero_counts()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
    start = time.perf_counter()
    output = job()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    result.seconds.append(time.perf_counter() - start)
    if DEVICE == "cuda":
        result.peak_bytes = max(result.peak_bytes, torch.cuda.max_memory_allocated() - held)
    result.output = output.cpu()
    result.calls = {p.name: count for p in PATCHES if (count := process.calls(p.name))}
