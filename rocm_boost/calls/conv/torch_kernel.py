"""`torch.conv3d`, whoever calls it: kernels in torch's dispatcher, and a way in when compiled."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rocm_boost.calls import context, torch_kernels
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.patching.module_view import module_view, with_global
from rocm_boost.patching.swaps import Attribute, Swaps

_aten: Any = torch.ops.aten
_APPLIED: dict[Any, set[object]] = {_aten.conv3d.default: set(), _aten.conv3d.padding: set()}
_OVERRIDES = frozenset().union(*map(torch_kernels.overrides_of, _APPLIED))
TORCHS_FUNCTION: Callable[..., Tensor] = torch._C._VariableFunctions.conv3d


def install(swaps: Swaps, dispatcher: Dispatcher) -> None:
    for op, applied in _APPLIED.items():
        swaps.add(torch_kernels.Registration(op, "conv3d", _kernel(op, dispatcher), applied))
    # The compiler takes the op apart before its graph runs, so compiled code never reaches those.
    method = vars(torch.nn.Conv3d)["_conv_forward"]
    if is_torchs_own(method) and "F" in method.__code__.co_names:  # Not someone's, nor our copy.
        routed = functools.partial(_when_compiled, dispatcher.site.name)
        view = module_view(functional, "conv3d", TORCHS_FUNCTION, routed, lambda given: given)
        copy = with_global(method, "F", view)
        swaps.add(Attribute(torch.nn.Conv3d, "_conv_forward", method, copy))


def is_torchs_own(method: object) -> bool:
    """Whether a method of a convolution layer is torch's, or our copy of it."""
    return getattr(method, "__globals__", None) is vars(torch.nn.modules.conv)


def has_programs_kernel() -> bool:
    """Whether the program has registered its own conv3d through `torch.library`."""
    return not torch_kernels.python_kernels.isdisjoint(_OVERRIDES)


def _kernel(op: Any, dispatcher: Dispatcher) -> torch_kernels.Kernel:
    below = torch_kernels.below(op)
    is_finalizing, composite = sys.is_finalizing, torch._C.DispatchKey.CompositeImplicitAutograd

    @functools.cache
    def route() -> Callable[..., Tensor] | None:
        def load() -> Callable[..., Tensor]:
            # Not at the top: most programs that start a GPU have no 3-D convolution.
            from rocm_boost.calls.conv.arguments import route

            return route

        return dispatcher.safely(load)

    def kernel(x: Tensor, weight: Tensor, *args: Any) -> Tensor:
        if is_finalizing():  # A `__del__` may run after our modules have been emptied.
            return op._op_dk(composite, x, weight, *args)  # type: ignore[no-any-return]
        # Whatever we did to a traced call would be baked into graphs that torch caches.
        if context.is_compiler_tracing(x, weight, *args[:1]):
            return op.decompose(x, weight, *args)  # type: ignore[no-any-return]
        stock = functools.partial(below, x, weight, *args)
        if not has_programs_kernel() and (decide := route()):
            return decide(dispatcher, stock, x, weight, *args)
        return stock()

    return kernel


def _when_compiled(site: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    if function is not TORCHS_FUNCTION:  # The program's own, which may compute anything.
        return function

    def conv3d(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Sequence[int],
        padding: Sequence[int] | str,
        dilation: Sequence[int],
        groups: int,
    ) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            from rocm_boost.calls.conv import compiled

            output = compiled.route(site, x, weight, bias, stride, padding, dilation, groups)
            if output is not None:
                return output
        return function(x, weight, bias, stride, padding, dilation, groups)

    return conv3d
