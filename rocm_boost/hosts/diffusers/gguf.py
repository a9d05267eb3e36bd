"""Where Diffusers dequantises GGUF weights."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rocm_boost.calls.gguf.spec import GgufSpec
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.dispatch.site import Site
from rocm_boost.patching.swaps import Moved, Swaps, expect_function, find

if TYPE_CHECKING:
    from torch import Tensor

_FUNCTION, _METHOD = "dequantize_gguf_tensor", "GGUFLinear.forward_native"
_METHODS_NAMES = (
    *(_FUNCTION, "weight", "to", "compute_dtype", "bias"),
    *("torch", "nn", "functional", "linear"),
)


def _install(module: ModuleType, swaps: Swaps, dispatcher: Dispatcher) -> None:
    import torch
    from torch.compiler import is_compiling

    from rocm_boost.hosts.diffusers.gguf_compiled import route_traced
    from rocm_boost.hosts.diffusers.gguf_route import Router

    expect_function(module, find(module, _FUNCTION), ["tensor"])
    site, name, parameter = dispatcher.site.name, module.__name__, find(module, "GGUFParameter")
    # Our function, and its form with a cast.
    ours: list[tuple[object, Callable[[Any, torch.dtype], Tensor]]] = []

    def routed_function(stock: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
        eager = Router(module, stock, dispatcher).of_parameter

        def route(tensor: Any, dtype: torch.dtype | None) -> Tensor | None:
            if not is_compiling():
                return eager(tensor, dtype)
            return route_traced(site, name, tensor, dtype) if type(tensor) is parameter else None

        @functools.wraps(stock)
        def dequantize_gguf_tensor(tensor: Any) -> Tensor:
            weight = route(tensor, None)
            return stock(tensor) if weight is None else weight

        def dequantize_to(tensor: Any, dtype: torch.dtype) -> Tensor:
            weight = route(tensor, dtype)
            return stock(tensor).to(dtype) if weight is None else weight

        ours.append((dequantize_gguf_tensor, dequantize_to))
        return dequantize_gguf_tensor

    def routed_method(stock: Callable[[Any, Tensor], Tensor]) -> Callable[[Any, Tensor], Tensor]:
        """Saves the pass that casts the weight."""

        @functools.wraps(stock)
        def forward_native(self: Any, inputs: Tensor) -> Tensor:
            # Whatever has since been put in the function's place must still be called.
            for function, dequantize_to in ours:
                if module.dequantize_gguf_tensor is function:
                    weight, bias = dequantize_to(self.weight, self.compute_dtype), self.bias
                    bias = None if bias is None else bias.to(self.compute_dtype)
                    return torch.nn.functional.linear(inputs, weight, bias)
            return stock(self, inputs)

        return forward_native

    swaps.attribute(module, _FUNCTION, routed_function, by_name=True)
    if _only_casts_and_multiplies(module):
        swaps.attribute(module, _METHOD, routed_method)


def _only_casts_and_multiplies(module: ModuleType) -> bool:
    """If the layer does anything else, it keeps its code, and still calls our function."""
    try:
        method = find(module, _METHOD)
        expect_function(module, method, ["self", "inputs"])
    except Moved:
        return False
    return bool(inspect.unwrap(method).__code__.co_names == _METHODS_NAMES)


GGUF = Site(
    "diffusers.gguf",
    GgufSpec,
    ("diffusers.quantizers.gguf.utils",),
    rf"def {_FUNCTION}\(",
    _install,
)
