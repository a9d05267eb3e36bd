"""Where SGLang picks an attention backend that the user did not name.

The choice is corrected where it is made, because later steps size memory and caches by it. The
prefill, decode and draft backends follow it unless the user has set them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rocm_boost.dispatch import load_time
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.dispatch.site import Site
from rocm_boost.hardware import cards
from rocm_boost.patches import sglang_attention
from rocm_boost.patching.swaps import Moved, Swaps, expect_function, find

_BACKEND = "attention_backend"
_USERS_FIELDS = [f"{role}{_BACKEND}" for role in ("", "prefill_", "decode_", "speculative_draft_")]
_FAIL_ON_A_RADEON = ("aiter", "fa3")
"""Older releases fall back to the second, which is NVIDIA's, for deterministic inference."""
_DECLARATIONS = {
    "_invoke_provider": (["fn", "server_args", "hf_config"], 1),
    "_deterministic_attention_backend": (["view"], 0),
}
"""They name a backend before the default is asked: for models such as gpt-oss, and for a mode."""
_STEPS_THAT_SET_IT = ("_handle_model_specific_adjustments", "_handle_deterministic_inference")


def _corrected(dispatcher: Dispatcher, backend: object, named: list[object], args: Any) -> object:
    # If the user names this backend for one phase, it works there, so it stays for the others too.
    if backend not in _FAIL_ON_A_RADEON or backend in named:
        return backend
    if not load_time.is_needed_on(dispatcher, lambda: cards.at(args.base_gpu_id)):
        return backend
    load_time.count_use(dispatcher)
    return "triton"


def _named(server_args: Any) -> list[object]:
    return [getattr(server_args, field, None) for field in _USERS_FIELDS]


def _wrap_default(dispatcher: Dispatcher, stock: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(stock)
    def get_default(server_args: Any, *args: Any, **kwargs: Any) -> object:
        backend = stock(server_args, *args, **kwargs)
        return _corrected(dispatcher, backend, _named(server_args), server_args)

    return get_default


def _wrap_declaration(
    dispatcher: Dispatcher, position: int, stock: Callable[..., Any]
) -> Callable[..., Any]:
    """For a function that returns settings, and has the server's arguments at that position."""

    @functools.wraps(stock)
    def declare(*args: Any, **kwargs: Any) -> Any:
        declared = stock(*args, **kwargs)
        if _BACKEND not in declared or len(args) <= position:
            return declared
        given = args[position]
        backend = _corrected(dispatcher, declared[_BACKEND], _named(given), given)
        return {**declared, _BACKEND: backend}

    return declare


def _wrap_step(dispatcher: Dispatcher, stock: Callable[[Any], object]) -> Callable[[Any], object]:
    """In older releases, such a model or mode sets the field itself."""

    @functools.wraps(stock)
    def handle(self: Any) -> object:
        named = _named(self)
        result = stock(self)
        backend = _corrected(dispatcher, self.attention_backend, named, self)
        if backend != self.attention_backend:
            self.attention_backend = backend
        return result

    return handle


def _install(module: ModuleType, swaps: Swaps, dispatcher: Dispatcher) -> None:
    default, step = (functools.partial(wrap, dispatcher) for wrap in (_wrap_default, _wrap_step))
    # Releases have moved these among the site's modules, so each may hold any or none.
    if not dispatcher.site.is_present():
        raise Moved("SGLang has no get_default_attn_backend")
    if hasattr(module, "get_default_attn_backend"):
        leading, known = ["server_args"], ["use_mla_backend", "model_config"]
        expect_function(module, module.get_default_attn_backend, leading, known)
        swaps.attribute(module, "get_default_attn_backend", default, by_name=True)
    for name, (parameters, position) in _DECLARATIONS.items():
        if hasattr(module, name):
            expect_function(module, getattr(module, name), parameters)
            declaration = functools.partial(_wrap_declaration, dispatcher, position)
            swaps.attribute(module, name, declaration, by_name=True)
    if hasattr(getattr(module, "ServerArgs", None), "_get_default_attn_backend"):  # Before 0.5.19.
        swaps.attribute(module, "ServerArgs._get_default_attn_backend", default)
        for name in _STEPS_THAT_SET_IT:
            expect_function(module, find(module, f"ServerArgs.{name}"), ["self"])
            swaps.attribute(module, f"ServerArgs.{name}", step)


DEFAULT_ATTENTION = Site(
    "sglang.default-attention",
    sglang_attention.PATCH,
    (
        "sglang.srt.arg_groups.model_override_base",
        "sglang.srt.server_args",
        "sglang.srt.arg_groups.overrides",
    ),
    r"def _?get_default_attn_backend\(",
    _install,
)
