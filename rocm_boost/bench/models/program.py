"""What a worker does. As in any program, the start-up hook alone decides what is patched."""

from __future__ import annotations

import dataclasses
import math
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rocm_boost.bench import workbench
from rocm_boost.bench.models.job import Job
from rocm_boost.hardware import devices
from rocm_boost.patches import PATCHES
from rocm_boost.state import process
from rocm_boost.tuning import timer
from rocm_boost.verdicts import State


class Probe:
    def __init__(self, _subject: str) -> None:
        self._device = workbench.open_device()

    def card(self) -> tuple[dict[str, Any], int]:
        """The device, and its free bytes."""
        device = self._device
        return dataclasses.asdict(device), devices.free_memory(device.index) if device.is_gpu else 0


class Program:
    def __init__(self, builder: str) -> None:
        self._build = pkgutil.resolve_name(builder)
        self._jobs: Sequence[Job] = ()

    def load(self, shape: Mapping[str, Any]) -> dict[str, Any]:
        start = timer.clock()
        torch.set_grad_enabled(False)
        self._device = workbench.open_device()
        self._jobs = self._build(self._device, **shape)
        return self._end_turn(seconds=timer.clock() - start)

    def run(self, job: int, path: str) -> dict[str, Any]:
        """Saves the output at `path`."""
        start = timer.clock()
        output = self._jobs[job].output().cpu()
        seconds = timer.clock() - start
        torch.save(output, path)
        return self._end_turn(seconds=seconds, is_finite=bool(output.isfinite().all()))

    def run_reference(self, job: int, path: str) -> bool | None:
        """Whether the output, which it saves at `path`, is finite. None if the job has none."""
        if (reference := self._jobs[job].reference) is None:
            return None
        output = reference().cpu()
        torch.save(output, path)
        workbench.release_memory(self._device)
        return bool(output.isfinite().all())

    def sample(self, job: int) -> dict[str, Any]:
        device, before = self._device, _measuring_so_far()
        if device.is_gpu:
            torch.cuda.reset_peak_memory_stats(device.index)
        times = self._jobs[job].seconds()
        peak = torch.cuda.max_memory_allocated(device.index) / 2**20 if device.is_gpu else None
        return self._end_turn(times=times, peak_mib=peak, had_trial=_measuring_so_far() != before)

    def difference(self, path: str, expected_path: str) -> float | None:
        return difference(*(torch.load(each, weights_only=True) for each in (path, expected_path)))

    def _end_turn(self, **answer: Any) -> dict[str, Any]:
        timer.wait_for(self._device)
        workbench.release_memory(self._device)  # The other side may need all of it.
        calls = {
            patch.name: process.calls(patch.name) for patch in PATCHES if patch.implementations
        }
        failures = (
            f"{n} failed: {t.failure}" for (n, _), t in process.tallies.items() if t.failure
        )
        return {
            **answer,
            "patches": {name: count for name, count in calls.items() if count},
            "variables": [name for name, v in process.variables.items() if v.state is State.ON],
            "trial_seconds": process.measuring_seconds,
            "failure": next(failures, None),
        }


def difference(output: torch.Tensor, expected: torch.Tensor) -> float | None:
    """The worst slice's relative difference. None if an output is misshapen or not finite."""
    if output.shape != expected.shape:
        return None
    output, expected = (each.float().reshape(len(each), -1) for each in (output, expected))
    worst = float(((output - expected).norm(dim=1) / expected.norm(dim=1)).max())
    return worst if math.isfinite(worst) else None


def _measuring_so_far() -> tuple[float, int]:
    """The time of all trials, and the calls that a convolution's runner-up has been tried on."""
    return process.measuring_seconds, sum(len(times) for _, times in process.overseen.values())
