"""Has vLLM count the scratch memory of our paged attention, before it sizes its cache."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from rocm_boost.dispatch import load_time
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.dispatch.site import Site
from rocm_boost.hardware import devices
from rocm_boost.hosts.vllm import paged
from rocm_boost.ops.tiles import MAX_SCRATCH_BYTES
from rocm_boost.patches import memory_reserve
from rocm_boost.patching.swaps import Swaps
from rocm_boost.state import process

_SCRATCH_COPIES = 2
"""One for the graphs, which share their memory, and one for the calls outside them."""


def _count_scratch(module: ModuleType, swaps: Swaps, dispatcher: Dispatcher) -> None:
    """vLLM runs no attention while it measures its peak memory, so we hold our share meanwhile."""

    def reserve(profile: Any) -> object:
        torch, place = sys.modules["torch"], profile.before_create.device_
        device = devices.get(torch.empty(0, device=place).get_device())
        served = (process.dispatchers[site.name] for site in paged.SITES)
        if not any(each.could_apply_on(device) for each in served):
            return None
        load_time.count_use(dispatcher)
        return torch.empty(_SCRATCH_COPIES * MAX_SCRATCH_BYTES, dtype=torch.uint8, device=place)

    def wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        @contextlib.contextmanager
        def memory_profiling(*args: Any, **kwargs: Any) -> Iterator[Any]:
            with stock(*args, **kwargs) as result:
                held = dispatcher.safely(lambda: reserve(result)) if dispatcher.is_active else None
                yield result
                del held

        return memory_profiling

    swaps.attribute(module, "memory_profiling", wrap, by_name=True, layer="reserve")


SITE = Site(
    "vllm.scratch-memory",
    memory_reserve.PATCH,
    ("vllm.utils.mem_utils",),
    r"def memory_profiling\(",
    _count_scratch,
)
