"""SGLang, with its diffusion runtime."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rocm_boost import installed
from rocm_boost.calls.launch import packed_prefill
from rocm_boost.calls.launch.specs import PackedPrefillSpec
from rocm_boost.calls.linear.spec import LinearSpec
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.dispatch.site import Host, Site, no_objection
from rocm_boost.hardware import architectures
from rocm_boost.hosts._common import capture_site, sdpa_site, wrong_aiter
from rocm_boost.patching.swaps import Moved, Swaps, expect_function, find
from rocm_boost.settings import flag
from rocm_boost.verdicts import TIP, Advice

if TYPE_CHECKING:
    from torch import Tensor

_USE_AITER, _USE_TGEMM = "SGLANG_USE_AITER", "SGLANG_USE_ROCM_AITER_TGEMM"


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
    return f"{_USE_TGEMM} is set, and that wins" if os.environ.get(_USE_TGEMM) else None


def _forbids(library: str) -> str | None:
    return f"{_USE_AITER} is off" if library == "aiter" and flag(_USE_AITER) is False else None


def _vision_goes_to_aiter(arch: str) -> str | None:
    uses_aiter = arch.startswith(("gfx94", "gfx95", "gfx1")) and flag(_USE_AITER)
    return f"{_USE_AITER} sends vision towers to aiter" if uses_aiter else None


def _is_batch_invariant() -> bool:
    ops = sys.modules.get("sglang.srt.batch_invariant_ops")
    is_on = getattr(ops, "is_batch_invariant_mode_enabled", bool)
    return bool(flag("SGLANG_ENABLE_DETERMINISTIC_INFERENCE") or is_on())


def _advice(archs: set[str]) -> Iterator[Advice]:
    card = min(filter(architectures.is_rdna, archs - architectures.DISPLAY_ONLY), default=None)
    if card and flag(_USE_AITER):
        yield Advice(
            "sglang-aiter",
            f"{_USE_AITER} turns on kernels made for Instinct cards, which can fail on {card}.",
            f"Unset {_USE_AITER}.",
        )
    if not installed.folder("sglang"):
        return
    yield from wrong_aiter(archs)
    if card:
        yield Advice(
            "sglang-attention",
            f"SGLang picks aiter's attention on every AMD GPU, and that can fail on {card}.",
            "If it does, pass `--attention-backend triton`.",
            TIP,
        )


SDPA = sdpa_site(
    "sglang.sdpa",
    "sglang.multimodal_gen.runtime.layers.attention.backends.sdpa",
    further_modules=(
        r"sglang\.(multimodal_gen\.runtime\.(layers|models)|kernels\.ops\.diffusion\.sites"
        r"|srt\.(layers\.attention|model_executor|models))\..+"
    ),
)
VISION_PREFILL = Site(
    "sglang.vision-prefill",
    PackedPrefillSpec,
    (
        "sglang.kernels.ops.attention.prefill_attention",
        "sglang.srt.layers.attention.triton_ops.prefill_attention",
    ),
    packed_prefill.MARKER,
    functools.partial(
        packed_prefill.install, causal_fault="SGLang's causal path gives NaN with a narrow tile"
    ),
    bypassed=_vision_goes_to_aiter,
)
LINEAR = Site(
    "sglang.linear",
    LinearSpec,
    ("sglang.multimodal_gen.runtime.layers.linear",),
    r"def apply_unquantized_linear\(|class UnquantizedLinearMethod\b",
    _route_linear,
    users_choice=_users_choice_of_gemm,
    forbids=_forbids,
)
CAPTURES = (
    capture_site("sglang.graph-capture", "sglang.srt.distributed.parallel_state"),
    capture_site(
        "sglang.diffusion-capture", "sglang.multimodal_gen.runtime.distributed.group_coordinator"
    ),
)

HOST = Host(
    "sglang",
    "SGLang",
    ("0.5.12", "1.0.1"),
    (SDPA, VISION_PREFILL, LINEAR, *CAPTURES),
    variables=(_USE_AITER, _USE_TGEMM),
    is_batch_invariant=_is_batch_invariant,
    backends=lambda: ["aiter"] if installed.has_aiter() else [],
    advice=_advice,
)
