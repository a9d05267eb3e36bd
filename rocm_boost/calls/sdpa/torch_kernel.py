"""Our kernel for SDPA in torch's dispatcher, which sees every eager call, whoever makes it.

`CausalBias` lies above it too, and so acts first.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rocm_boost.calls import context, torch_kernels
from rocm_boost.calls.sdpa import stock
from rocm_boost.dispatch.dispatcher import Dispatcher

_C: Any = torch._C


def registration(dispatcher: Dispatcher) -> torch_kernels.Registration:
    return torch_kernels.Registration(stock.OP, "SDPA", _kernel(dispatcher), stock.kernels_of_ours)


def _kernel(dispatcher: Dispatcher) -> Callable[..., Tensor]:
    declined, thread, below = dispatcher.declined, stock.thread, stock.below_the_site
    is_finalizing, torchs_own = sys.is_finalizing, stock.OP._op_dk
    composite = _C.DispatchKey.CompositeImplicitAutograd

    @functools.cache
    def route() -> Callable[..., Tensor | None] | None:
        def load() -> Callable[..., Tensor | None]:
            # Not at the top: most programs that start a GPU never call SDPA.
            from rocm_boost.calls.sdpa.eager import eager_route

            return eager_route(dispatcher, in_torch=True)

        return dispatcher.safely(load)

    def kernel(query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if is_finalizing():  # A `__del__` may call SDPA after our modules have been emptied.
            return torchs_own(composite, query, key, *args, **kwargs)  # type: ignore[no-any-return]
        is_settled = thread.is_in_decided_call or query.is_nested or key.is_nested
        if not is_settled and type(query) is Tensor and type(key) is Tensor:
            try:
                is_settled = context.outline(query, key) in declined
            except TypeError:  # A compiled `torch.func` transform has symbolic sizes.
                is_settled = False
        if not is_settled:
            # Whatever we did to a traced call would be baked into graphs that torch caches.
            if context.is_compiler_tracing(query, key, *args):
                return stock.OP.decompose(query, key, *args, **kwargs)  # type: ignore[no-any-return]
            is_ours_to_decide = (query.is_cuda or query.is_cpu) and not stock.has_programs_kernel()
            if is_ours_to_decide and (decide := route()):
                output = decide(below, query, key, *args, **kwargs)
                if output is not None:
                    return output
        return below(query, key, *args, **kwargs)

    return kernel
