"""Finds the SDPA backends that can serve an example's stock call."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rocm_boost.bench.stopwatch import Switch
from rocm_boost.hardware import devices
from rocm_boost.hardware.devices import Device
from rocm_boost.ops import compare

_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}
# The math kernel takes about 10. Where the GPU shares the system's memory, a close fit swaps.
_BYTES_PER_SCORE = 16


class _Watcher(torch.overrides.TorchFunctionMode):
    scores = 0
    """Elements in the largest score matrix of any SDPA call."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention:
            named = dict(zip(("query", "key"), args, strict=False)) | kwargs
            scores = math.prod(named["query"].shape[:-1]) * named["key"].size(-2)
            self.scores = max(self.scores, scores)
        return func(*args, **kwargs)


def usable(call: Callable[[], Tensor], expected: Tensor, device: Device) -> dict[str, Switch]:
    """The backends under which `call` gives `expected`. Empty if it does not use SDPA."""
    with _Watcher() as watcher:
        call()
    if not watcher.scores:
        return {}
    math_fits = watcher.scores * _BYTES_PER_SCORE < devices.free_memory(device.index)
    found: dict[str, Switch] = {}
    for name, backend in _BACKENDS.items():
        switch = functools.partial(sdpa_kernel, backend)
        if (name != "math" or math_fits) and _gives(call, switch, expected):
            found[name] = switch
    return found


def _gives(call: Callable[[], Tensor], switch: Switch, expected: Tensor) -> bool:
    try:
        with warnings.catch_warnings(), switch():
            warnings.simplefilter("ignore")  # torch lists why each other backend is unfit.
            return compare.agrees(call(), expected)
    except RuntimeError:  # No such kernel for this card or shape, or not enough memory.
        return False
