"""Our kernel for SDPA in torch's dispatcher, which sees every eager call, whoever makes it.

It lies below autocast, function modes, `CausalBias` and `torch.jit.trace`, so those act first.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rocm_boost.calls import context
from rocm_boost.calls.sdpa import stock
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.patching.swaps import Moved
from rocm_boost.state import process

_C: Any = torch._C


class Registration:
    def __init__(self, dispatcher: Dispatcher) -> None:
        if not hasattr(_C._dynamo.eval_frame, "set_code_exec_strategy"):
            raise Moved("this torch is too old to keep its compiler out of our kernel")
        backends = {_C._dispatch_key_for_device("cuda")}
        if process.settings.arch or process.settings.enabled:
            backends.add("CPU")
        # Inference mode skips autograd's keys. A kernel under the backend's own key would serve
        # there too, but the compiler then keeps SDPA whole in its graphs, and in their caches.
        self._keys = [*(f"Autograd{backend}" for backend in backends), "BackendSelect"]
        self._kernel, self._library = _kernel(dispatcher), None
        # `importlib.reload(torch)` installs the site anew, while the first kernel is still there.
        self._is_needed = not stock.kernels_of_ours
        for key in (*backends, *self._keys) if self._is_needed else ():
            if _C._dispatch_has_kernel_for_dispatch_key(stock.OP.name(), key):
                raise Moved(f"another library has registered its own SDPA for {key}")

    def apply(self) -> None:
        if self._library is not None or not self._is_needed:
            return
        # Not `torch.library`, which may refuse a program's own kernel once it knows of ours.
        self._library = library = _C._dispatch_library("IMPL", "aten", "", __file__, 0)
        stock.kernels_of_ours.add(self)
        for key in self._keys:
            library.impl(stock.NAME, key, self._kernel, False)

    def undo(self) -> bool:
        library: Any = self._library
        if library is not None:
            library.reset()
            stock.OP._dispatch_cache.clear()  # The compiler's dispatcher remembers our keys.
            stock.kernels_of_ours.discard(self)
        self._library = None
        return True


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

    # Between two graphs, Dynamo would take this for a function of the program's, and compile it.
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    return kernel
