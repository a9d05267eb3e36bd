"""SGLang's RMSNorm layers, where they run on vLLM's kernels: without aiter, and beside a vLLM."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rocm_boost import installed
from rocm_boost.dispatch import load_time
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.dispatch.site import Site
from rocm_boost.hardware import devices
from rocm_boost.hosts.sglang.variables import USE_AITER
from rocm_boost.patches import sglang_rmsnorm
from rocm_boost.patching.swaps import Moved, Swaps, expect_function, find
from rocm_boost.settings import flag

if TYPE_CHECKING:
    from torch import Tensor

_MODULE = "sglang.srt.layers.layernorm"
_WEIGHTS = {"RMSNorm": "weight", "GemmaRMSNorm": "gemma_weight"}
"""The classes that call vLLM, each with the factor that its kernel is given."""
_PARAMETERS = ("self", "x", "residual", "post_residual_addition")
_OPTIONS = ("variance_size_override", "override_orig_dtype")
_OPTIONS_WITH_A_RESIDUAL = ("fp32_residual", "cast_x_before_out_mul")
"""SGLang does not pass either kind on, and the kernels have no such options."""


def _install(module: ModuleType, swaps: Swaps, dispatcher: Dispatcher) -> None:
    import torch

    if not re.search(dispatcher.site.marker, installed.source_of(module) or ""):
        raise Moved(f"{module.__name__} no longer passes vLLM six arguments")
    if not _has_the_fault(module):
        return
    fused_add = module.fused_add_rms_norm
    # A vLLM that was built for another platform or torch imports all the same.
    has_kernels = all(hasattr(torch.ops._C, op) for op in ("rms_norm", "fused_add_rms_norm"))

    def takes_call(device: int) -> bool:
        is_needed = load_time.is_needed_on(dispatcher, functools.partial(devices.get, device))
        if is_needed:
            load_time.count_use(dispatcher)
        return is_needed

    torch.compiler.assume_constant_result(takes_call)  # type: ignore[no-untyped-call]

    def wrap(factor: str, stock: Callable[..., Any]) -> Callable[..., Any]:
        names, probe = inspect.unwrap(stock).__code__.co_names, "is_batch_invariant_mode_enabled"
        if factor not in names:
            raise Moved(f"{stock.__qualname__} no longer reads {factor}")
        # Later releases have kernels of their own for that mode.
        avoids_vllm = find(module, probe) if probe in names else bool

        @functools.wraps(stock)
        def forward_hip(
            self: Any,
            x: Tensor,
            residual: Tensor | None = None,
            post_residual_addition: Tensor | None = None,
            *args: Any,
            **kwargs: Any,
        ) -> Any:
            weight = getattr(self, factor)
            fits = has_kernels and _kernels_can_run(self, x, residual, weight)
            if (fits and residual is None) or avoids_vllm() or not takes_call(x.get_device()):
                return stock(self, x, residual, post_residual_addition, *args, **kwargs)
            if not fits or residual is None:
                return self.forward_native(x, residual, post_residual_addition)
            if post_residual_addition is not None:
                residual = residual + post_residual_addition
            # The kernel works in place, and on ROCm SGLang's callers get new tensors.
            x, residual = (t.clone(memory_format=torch.contiguous_format) for t in (x, residual))
            fused_add(x, residual, weight.data, self.variance_epsilon)
            return x, residual

        return forward_hip

    for name, factor in _WEIGHTS.items():
        method = f"{name}.forward_hip"
        expect_function(module, find(module, method), _PARAMETERS, ["quant_linear"])
        swaps.attribute(module, method, functools.partial(wrap, factor))


def _has_the_fault(module: ModuleType) -> bool:
    if find(module, "_use_aiter") or not find(module, "_has_vllm_rms_norm"):
        return False
    # In some of AMD's forks of vLLM, it does take six.
    return len(inspect.signature(find(module, "fused_add_rms_norm")).parameters) == 4


def _kernels_can_run(layer: Any, x: Tensor, residual: Tensor | None, weight: Tensor) -> bool:
    if any(getattr(layer, name, None) for name in _OPTIONS):
        return False
    if residual is not None and (
        (residual.shape, residual.dtype) != (x.shape, x.dtype)
        or any(getattr(layer, name, None) for name in _OPTIONS_WITH_A_RESIDUAL)
    ):
        return False
    return x.numel() > 0 and (weight.shape, weight.dtype) == (x.shape[-1:], x.dtype)


def _users_choice() -> str | None:
    return f"{USE_AITER} is set, and that wins" if flag(USE_AITER) else None


def _works_already(arch: str) -> str | None:
    source = installed.source("vllm._custom_ops")
    if not source:
        return "needed only where vLLM is installed too"
    parameters = re.search(r"def fused_add_rms_norm\((.*?)\)", source, re.DOTALL)
    is_faulty = parameters and len(parameters[1].strip(", \n").split(",")) == 4
    return None if is_faulty else "this vLLM does not have the fault"


RMSNORM = Site(
    "sglang.rmsnorm",
    sglang_rmsnorm.PATCH,
    (_MODULE,),
    r"fused_add_rms_norm\(\s*out, x, residual_out, residual,",
    _install,
    bypassed=_works_already,
    users_choice=_users_choice,
)
