"""vLLM's fused MoE launchers. They run inside its custom ops, so its compiler never sees ours.

A launch is taken only if its config is the one that vLLM's own look-up has just returned. Any other
is the caller's choice. The look-up also tells a trial what vLLM would launch at other sizes.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from rocm_boost.calls.experts.call import Config, ExpertsCall
from rocm_boost.calls.experts.spec import FP8, INT4, UNQUANTISED, ExpertsSpec
from rocm_boost.calls.reasons import BATCH_INVARIANT, first_of
from rocm_boost.calls.words import dtype_name
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.dispatch.site import Site
from rocm_boost.hardware import devices
from rocm_boost.hosts.vllm import config_files
from rocm_boost.patching.swaps import Swaps, expect_function, find
from rocm_boost.settings import flag
from rocm_boost.tuning.conditions import is_replayed

_PACKAGE = "vllm.model_executor.layers.fused_moe"
_LOOK_UP = "try_get_optimal_moe_config"
_SHARED = (
    *("topk_weights", "sorted_token_ids", "expert_ids", "num_tokens_post_padded"),
    *("mul_routed_weight", "top_k", "config", "compute_type"),
)
_LAUNCHERS = {
    "invoke_fused_moe_triton_kernel": ("A", "B", "C", "A_scale", "B_scale", *_SHARED),
    "invoke_fused_moe_wna16_triton_kernel": ("A", "B", "C", "B_scale", "B_zp", *_SHARED),
}
_OPTIONS = (
    *("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16"),
    *("per_channel_quant", "per_out_ch_quant", "block_shape", "B_bias"),
    *("A_is_sorted", "C_is_sorted", "num_input_tokens"),
)


class _LookUp(NamedTuple):
    """The arguments of the look-up."""

    w1_shape: Sequence[int]
    w2_shape: Sequence[int]
    top_k: int
    dtype: str | None
    M: int
    block_shape: Sequence[int] | None = None


class _Latest(threading.local):
    """This thread's last look-up."""

    look_up_args: _LookUp
    config: Config | None = None


def _install(module: ModuleType, swaps: Swaps, dispatcher: Dispatcher) -> None:
    look_up, latest = find(module, _LOOK_UP), _Latest()
    expect_function(module, look_up, _LookUp._fields)
    find(module, "get_moe_configs")
    swaps.attribute(module, _LOOK_UP, functools.partial(_noting, latest), by_name=True)
    for name, leading in _LAUNCHERS.items():
        expect_function(module, find(module, name), leading, _OPTIONS)
        wrap = functools.partial(_routed, module, look_up, latest, dispatcher)
        swaps.attribute(module, name, wrap, by_name=True)


def _noting(latest: _Latest, stock: Callable[..., Config]) -> Callable[..., Config]:
    from torch.compiler import is_compiling

    @functools.wraps(stock)
    def look_up(*args: Any, **kwargs: Any) -> Config:
        config = stock(*args, **kwargs)
        if not is_compiling():
            # `override_config` is how a program, or vLLM's own tuner, asks for a tile.
            override = getattr(sys.modules.get(_PACKAGE), "_config", None)
            latest.look_up_args = _LookUp(*args, **kwargs)
            latest.config = None if config is override else config
        return config

    return look_up


def _routed(
    module: ModuleType,
    look_up: Callable[..., Config],
    latest: _Latest,
    dispatcher: Dispatcher,
    stock: Callable[..., Any],
) -> Callable[..., Any]:
    from torch.compiler import is_compiling

    names = list(inspect.signature(stock).parameters)
    plan_for, declined = dispatcher.plan_for, dispatcher.declined

    @functools.wraps(stock)
    def launch(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (config := latest.config) is None:
            return stock(*args, **kwargs)
        arguments, look_up_args = (
            dict(zip(names, args, strict=False), **kwargs),
            latest.look_up_args,
        )
        try:
            signature = _signature(arguments, look_up_args)
            is_declined = arguments["config"] is not config or signature in declined
        except (TypeError, AttributeError, KeyError):
            is_declined = True  # The host will say what is wrong with its arguments.
        if not is_declined:
            call = ExpertsCall(
                stock,
                arguments,
                lambda given: _describe(module, dispatcher, look_up_args, given),
                lambda tokens: look_up(*look_up_args._replace(M=tokens)),
            )
            if plan := plan_for(call, signature):
                return plan(call)
        return stock(*args, **kwargs)

    return launch


def _signature(arguments: dict[str, Any], look_up_args: _LookUp) -> tuple[Any, ...]:
    """It covers all that `_describe` reads."""
    x, weights, output, get = arguments["A"], arguments["B"], arguments["C"], arguments.get
    return (
        (x.shape, weights.shape, output.shape, x.dtype, weights.dtype, output.dtype),
        (
            look_up_args.w2_shape,
            look_up_args.dtype,
            look_up_args.M,
            arguments["top_k"],
            get("use_fp8_w8a8"),
        ),
        (get("B_scale") is None, get("B_zp") is None, get("A_is_sorted") or get("C_is_sorted")),
        tuple(get("block_shape") or ()),
        output.get_device(),
        is_replayed(),
    )


def _describe(
    module: ModuleType, dispatcher: Dispatcher, look_up_args: _LookUp, arguments: dict[str, Any]
) -> ExpertsSpec:
    x, output, (experts, n, _) = arguments["A"], arguments["C"], arguments["B"].shape
    weights, table = _weights(arguments), _table(module, look_up_args)
    is_plain = (
        output.shape == (look_up_args.M, output.size(1), n)
        and x.size(0) * arguments["top_k"] == look_up_args.M * output.size(1)
        and not (arguments.get("A_is_sorted") or arguments.get("C_is_sorted"))
    )
    return ExpertsSpec(
        devices.get(output.get_device()),
        dtype_name(output.dtype),
        weights or UNQUANTISED,
        experts,
        output.size(1),
        n,
        x.size(1),
        look_up_args.M,
        group_size=(arguments.get("block_shape") or (0, 0))[1],
        zero_points=arguments.get("B_zp") is not None,
        from_table=table is not None,
        unsupported=first_of(
            not weights and "experts that are neither 16-bit, int4 nor FP8",
            not is_plain and "rows that are not laid out by token",
            flag("VLLM_TRITON_USE_TD") and "tensor descriptors",
            table and config_files.has_users_file(module, table) and config_files.USERS_FILE,
            dispatcher.is_batch_invariant() and BATCH_INVARIANT,
        ),
    )


def _weights(arguments: dict[str, Any]) -> str | None:
    x, weights = arguments["A"], arguments["B"]
    if "B_zp" in arguments:  # The launcher of weight-only quantisation.
        is_packed = dtype_name(weights.dtype) == "uint8" and 2 * weights.size(2) == x.size(1)
        return INT4 if is_packed else None
    if weights.dtype != x.dtype:
        return None
    if dtype_name(weights.dtype).startswith("float8"):
        return FP8 if arguments["use_fp8_w8a8"] else None
    return UNQUANTISED if arguments["B_scale"] is None else None


def _table(module: ModuleType, look_up_args: _LookUp) -> str | None:
    """How the name of the layer's config file starts, if vLLM has found one."""
    experts, _, width = look_up_args.w2_shape
    width *= 2 if look_up_args.dtype == "int4_w4a16" else 1
    # The arguments are vLLM's own, so its cache answers and it logs nothing more.
    found = module.get_moe_configs(
        experts, width, look_up_args.dtype, *look_up_args.block_shape or (0, 0)
    )
    return f"E={experts},N={width}" if found else None


FUSED_MOE = Site(
    "vllm.fused-moe",
    ExpertsSpec,
    (f"{_PACKAGE}.fused_moe",),
    r"def invoke_fused_moe_triton_kernel\(",
    _install,
    users_choice=config_files.users_moe_folder,
)
SITES = (FUSED_MOE,)
