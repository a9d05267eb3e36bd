"""Times several ways of making one call on a GPU, interleaved so that drift hits all alike.

torch is imported inside functions, since `bench --models` sums up its samples without it.
"""

from __future__ import annotations

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple

from rocm_boost.bench import workbench
from rocm_boost.hardware.devices import Device
from rocm_boost.tuning import timer

SAMPLE_SECONDS = 0.02
"""Long enough that waiting for the GPU, once in each sample, does not show."""
MIN_LAPS, MAX_LAPS = 2, 3
SECONDS = 2.0
"""No lap beyond the minimum starts after this long."""
_MAX_REPEATS = 1000
_PROBE_SIDE = 2048

Switch = Callable[[], AbstractContextManager[object]]
"""While it is entered, the call runs in one particular way."""


class Time(NamedTuple):
    ms: float
    """The median."""
    spread: float
    """Half the range of the samples, as a fraction of the median."""


def interleave(
    call: Callable[[], object], variants: Mapping[str, Switch], device: Device
) -> dict[str, Time]:
    """Each lap takes the variants forwards and then backwards. Put the costliest switch last."""
    samples: dict[str, list[float]] = {name: [] for name in variants}
    start = timer.clock()
    for laps in range(1, MAX_LAPS + 1):
        for name, turns in itertools.groupby([*variants, *reversed(list(variants))]):
            with variants[name]():
                for _ in turns:
                    samples[name].append(_warm_sample(call, device, samples[name]))
        if laps >= MIN_LAPS and timer.clock() - start > SECONDS:
            break
    return {name: summary(found) for name, found in samples.items()}


def _warm_sample(call: Callable[[], object], device: Device, earlier: list[float]) -> float:
    call()  # A switch makes the dispatcher decide again.
    seconds = min(earlier) if earlier else timer.sample(call, device, 1).seconds
    repeats = min(_MAX_REPEATS, math.ceil(SAMPLE_SECONDS / max(seconds, 1e-9)))
    for _ in range(repeats // 2):  # The GPU idled during the switch, and may have slowed down.
        call()
    return timer.sample(call, device, repeats).seconds


def summary(samples: list[float]) -> Time:
    median = statistics.median(samples)
    return Time(median * 1e3, (max(samples) - min(samples)) / (2 * median))


def peak_mib(call: Callable[[], object], device: Device) -> float:
    """The memory that one call takes beyond what is allocated already."""
    import torch

    before = torch.cuda.memory_allocated(device.index)
    torch.cuda.reset_peak_memory_stats(device.index)
    call()
    return (torch.cuda.max_memory_allocated(device.index) - before) / 2**20


@functools.cache
def float64_slowdown(device: Device) -> float:
    """How many times longer this GPU takes over float64 than over 16 bits."""
    import torch

    def seconds(dtype: torch.dtype) -> float:
        square = torch.ones(
            _PROBE_SIDE, _PROBE_SIDE, dtype=dtype, device=workbench.torch_name(device)
        )
        return min(timer.sample(lambda: square @ square, device, 2).seconds for _ in range(2))

    return seconds(torch.float64) / seconds(torch.float16)
