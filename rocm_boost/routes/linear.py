"""The route for SGLang's unquantised linear layers."""

from __future__ import annotations

import functools
import inspect
import operator
import os
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rocm_boost.hardware import devices
from rocm_boost.patching.records import Moved
from rocm_boost.patching.router import UNDECIDED, Router, routers
from rocm_boost.patching.swaps import Swaps, expect_parameters, find
from rocm_boost.routes import context
from rocm_boost.routes.facts import Matmul, dtype_name
from rocm_boost.routes.seams import SGLANG_TGEMM_VARIABLE
from rocm_boost.tuning.conditions import is_batch_invariant

Route = Callable[[Tensor, Tensor, Tensor | None], Tensor | None]
HostPath = Callable[[Tensor, Tensor, Tensor | None], bool]


@dataclass(slots=True)
class LinearCall:
    x: Tensor
    weight: Tensor
    bias: Tensor | None

    def stock(self) -> Tensor:
        """What SGLang does with every call that a patch may take."""
        return torch.nn.functional.linear(self.x, self.weight, self.bias)

    def inputs(self) -> tuple[Tensor, Tensor]:
        return self.x, self.weight

    def rehearsal(self) -> LinearCall:
        return self

    def output(self, returned: Any) -> Any:
        return returned

    def race_bytes(self) -> int:
        return 2 * self.x.nbytes // self.x.size(-1) * self.weight.size(0)

    def slice_if_oversized(self, free_bytes: int) -> None:
        return None

    slice_under_repair = slice_if_oversized


def at_unquantized_linear(module: ModuleType, swaps: Swaps, router: Router) -> None:
    # SGLang's FlyDSL path on gfx1250 is faster than any of our backends.
    host_path: HostPath = getattr(module, "_use_flydsl_linear", _never)
    seam, eager = router.seam.name, _eager_route(router, host_path, compiled=False)
    is_compiling = torch.compiler.is_compiling

    def traced(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        return _route_traced(seam, host_path, x, weight, bias)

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
        expect_parameters(module.apply_unquantized_linear, ("x", "weight", "bias"))
        swaps.attribute(module, "apply_unquantized_linear", routed_function, by_name=True)
    else:  # Before SGLang 0.5.19.
        method = "UnquantizedLinearMethod.apply"
        expect_parameters(find(module, method), ("self", "layer", "x", "bias"))
        # A method that leaves the product to a helper may have paths that we must not shadow.
        if "linear" not in inspect.unwrap(find(module, method)).__code__.co_names:
            raise Moved(f"{module.__name__} has no apply_unquantized_linear")
        swaps.attribute(module, method, routed_method)


def _never(*_: object) -> bool:
    return False


def _eager_route(router: Router, host_path: HostPath, *, compiled: bool) -> Route:
    plans, plain, circumstance_of = router.plans, context.PLAIN, context.circumstance
    is_any_autocast_on = context.is_any_autocast_on

    def describe(call: LinearCall) -> Matmul:
        x, weight, bias = call.x, call.weight, call.bias
        oddity = _oddity(host_path, x, weight, bias)
        m, (n, k) = (0, (0, 0)) if oddity else (x.numel() // x.size(-1), weight.shape)
        return _facts(x.get_device(), x.dtype, m, n, k, bias is not None, oddity, compiled)

    def route(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        try:
            outline = None
            if type(x) in plain and type(weight) in plain:
                outline = (x.shape, weight.shape, x.dtype, x.get_device())
                if outline in plans:
                    return None
            if circumstance := circumstance_of(x, weight, bias):
                if circumstance not in plans:
                    plans[circumstance] = None
                    router.decline(circumstance)
                return None
            signature = (
                outline,
                weight.dtype,
                bias is not None and (bias.shape, bias.dtype, bias.stride(), bias.device),
                x.is_meta,
                weight.device,
                x.is_contiguous() and weight.is_contiguous(),
                is_any_autocast_on() and context.autocast_dtype(x),
                compiled,
            )
        except (AttributeError, RuntimeError, TypeError):
            return None  # Not tensors that we know. The stock call copes, or says why not.
        plan = plans.get(signature, UNDECIDED)
        if plan is None:
            return None
        call = LinearCall(x, weight, bias)
        if plan is UNDECIDED:
            plan = router.decide(signature, describe, call, outline)
        return None if plan is None else plan(call)  # type: ignore[no-any-return,unused-ignore]

    return route


def _oddity(host_path: HostPath, x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    if x.ndim < 2 or weight.ndim != 2 or x.size(-1) != weight.size(1):
        return "an unusual shape"
    if bias is not None and bias.shape != weight.shape[:1]:
        return "an unusual bias"
    if x.is_meta or x.numel() == 0 or weight.numel() == 0:
        return "no data"
    if weight.dtype != x.dtype or (bias is not None and bias.dtype != x.dtype):
        return "mixed dtypes"
    if context.autocast_dtype(x) not in (None, x.dtype):
        return "autocast to another dtype"
    if weight.device != x.device or (bias is not None and bias.device != x.device):
        return "mixed devices"
    if not (
        x.is_contiguous() and weight.is_contiguous() and (bias is None or bias.is_contiguous())
    ):
        return "an operand is not contiguous"
    return "SGLang's own FlyDSL path takes it" if host_path(x, weight, bias) else None


def _facts(
    index: int,
    dtype: torch.dtype,
    m: int,
    n: int,
    k: int,
    bias: bool,
    unusual: str | None,
    compiled: bool,
) -> Matmul:
    if os.environ.get(SGLANG_TGEMM_VARIABLE):
        unusual = f"{SGLANG_TGEMM_VARIABLE} is set"
    elif is_batch_invariant():  # The backend, and aiter's kernel, change with M.
        unusual = "batch-invariant mode"
    device = devices.get(index)
    return Matmul(device, dtype_name(dtype), m, n, k, bias, unusual=unusual, compiled=compiled)


def _route_traced(
    seam: str, host_path: HostPath, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor | None:
    """As for attention: tracing decides only whether our op goes into the graph."""
    if context.traced_circumstance(x, weight, bias) or _oddity(host_path, x, weight, bias):
        return None
    n, k = operator.index(weight.size(0)), operator.index(weight.size(1))
    if not _is_wanted(seam, x.get_device(), x.dtype, n, k, bias is not None):
        return None
    output: Tensor = _linear(x, weight, bias, seam)
    return output


@context.traced_as_constant
def _is_wanted(seam: str, index: int, dtype: torch.dtype, n: int, k: int, bias: bool) -> bool:
    describe = functools.partial(_facts, index, dtype, 1, n, k, bias, None, True)
    return routers[seam].when_tracing(describe) is not None


@functools.cache
def _route_for(router: Router) -> Route:
    return _eager_route(router, _never, compiled=True)


@torch.library.custom_op("rocm_boost::routed_linear", mutates_args=())
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, seam: str) -> Tensor:
    output = _route_for(routers[seam])(x, weight, bias)
    return (LinearCall(x, weight, bias).stock() if output is None else output).contiguous()


@_linear.register_fake
def _empty_output(x: Tensor, weight: Tensor, bias: Tensor | None, seam: str) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.size(0))
