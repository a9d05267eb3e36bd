"""The linear layers of SGLang's diffusion models."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rocm_boost.calls.linear.spec import LinearSpec
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.dispatch.site import Site, no_objection
from rocm_boost.hosts.sglang.variables import USE_AITER, USE_TGEMM
from rocm_boost.patching.swaps import Moved, Swaps, expect_function, find
from rocm_boost.settings import flag

if TYPE_CHECKING:
    from torch import Tensor


def _route_linear(module: ModuleType, swaps: Swaps, dispatcher: Dispatcher) -> None:
    from torch.compiler import is_compiling

    from rocm_boost.calls.linear.compiled import route_traced
    from rocm_boost.calls.linear.eager import eager_route

    site, uses_flydsl = dispatcher.site.name, getattr(module, "_use_flydsl_linear", no_objection)

    def own_path(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
        # On gfx1250 it is faster than any of our backends.
        return "SGLang's own FlyDSL path takes it" if uses_flydsl(x, weight, bias) else None

    def traced(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        return route_traced(site, own_path, x, weight, bias)

    eager = eager_route(dispatcher, own_path)

    def routed_function(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @functools.wraps(stock)
        def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            output = (traced if is_compiling() else eager)(x, weight, bias)
            return stock(x, weight, bias) if output is None else output

        return linear

    def routed_method(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @functools.wraps(stock)
        def apply(self: object, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
            output = (traced if is_compiling() else eager)(x, layer.weight, bias)
            return stock(self, layer, x, bias) if output is None else output

        return apply

    if hasattr(module, "apply_unquantized_linear"):
        expect_function(module, module.apply_unquantized_linear, ("x", "weight", "bias"))
        swaps.attribute(module, "apply_unquantized_linear", routed_function, by_name=True)
    else:  # Before SGLang 0.5.19.
        method = "UnquantizedLinearMethod.apply"
        expect_function(module, find(module, method), ("self", "layer", "x", "bias"))
        # A method that leaves the product to a helper may have paths that we must not shadow.
        if "linear" not in inspect.unwrap(find(module, method)).__code__.co_names:
            raise Moved(f"{module.__name__} has no apply_unquantized_linear")
        swaps.attribute(module, method, routed_method)


def _users_choice_of_gemm() -> str | None:
    return f"{USE_TGEMM} is set, and that wins" if os.environ.get(USE_TGEMM) else None


def _forbids(library: str) -> str | None:
    return f"{USE_AITER} is off" if library == "aiter" and flag(USE_AITER) is False else None


LINEAR = Site(
    "sglang.linear",
    LinearSpec,
    ("sglang.multimodal_gen.runtime.layers.linear",),
    r"def apply_unquantized_linear\(|class UnquantizedLinearMethod\b",
    _route_linear,
    users_choice=_users_choice_of_gemm,
    forbids=_forbids,
)
