"""One piece of a model's work, as a builder hands it to `program`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rocm_boost.hardware.devices import Device
from rocm_boost.tuning import timer

SLOW_SECONDS = 1.0
"""A run this long hides what it costs to wake the GPU, so it gets no warm-up."""
_SAMPLE_SECONDS = 0.2


@dataclass(frozen=True)
class Job:
    output: Callable[[], Tensor]
    """One run. Each slice along the first dimension is checked by itself."""
    seconds: Callable[[], Sequence[float]]
    """One sample of each time that the job gives."""
    reference: Callable[[], Tensor] | None = None
    """The output without torch's fused attention, which is wrong on some cards."""


def of_call(call: Callable[[], Tensor], device: Device) -> Job:
    def seconds() -> list[float]:
        once = timer.sample(call, device, 1).seconds
        if once >= SLOW_SECONDS:
            return [once]
        return [timer.sample(call, device, math.ceil(_SAMPLE_SECONDS / once)).seconds]

    def reference() -> Tensor:
        with sdpa_kernel(SDPBackend.MATH):
            return call()

    return Job(call, seconds, reference)
