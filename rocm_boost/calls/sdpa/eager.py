"""From an eager SDPA call to the dispatcher. Every call passes here, so it is written for speed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rocm_boost.calls import context
from rocm_boost.calls.sdpa import stock
from rocm_boost.calls.sdpa.call import UNKNOWN_KEYWORD, UNSIZED, SdpaCall, math_bytes
from rocm_boost.calls.sdpa.rescue import SURE_TO_FIT
from rocm_boost.calls.sdpa.spec import BACKEND_CHOSEN
from rocm_boost.calls.sdpa.stock import SDPA, Sdpa
from rocm_boost.dispatch.dispatcher import UNDECIDED, Dispatcher
from rocm_boost.hardware import devices
from rocm_boost.tuning.conditions import is_replayed
from rocm_boost.tuning.sizes import MAX_DECODE_TOKENS


def _decode_outline(query: Tensor, key: Tensor, autocast: object) -> tuple[Any, ...] | None:
    """One outline for the steps of a generation until its length doubles. Each has a new length."""
    shape = query.shape
    # Under `torch.jit.trace` a size is a tensor, and comparing it would warn.
    if len(shape) != 4 or key.ndim != 4 or type(shape[2]) is not int:
        return None
    batch, heads, length, head_dim = key.shape
    if shape[2] > min(MAX_DECODE_TOKENS, length) or 2 * math_bytes(query, key) > SURE_TO_FIT:
        return None
    keys = (batch, heads, length.bit_length(), head_dim)
    return "decode", shape, keys, query.dtype, query.get_device(), autocast


def _layout(mask: Tensor) -> tuple[Any, ...]:
    return mask.shape, mask.stride(), mask.dtype, mask.get_device()


def eager_route(  # noqa: C901 - Each further function call would cost every declined call.
    dispatcher: Dispatcher,
    site_restriction: str | None = None,
    *,
    compiled: bool = False,
    for_graph: bool = False,
    in_torch: bool = False,
) -> Callable[..., Tensor | None]:
    """The route takes SDPA and its arguments. If it returns None, the caller makes the stock call.

    `site_restriction` is why no speed-up may take the calls that come this way, if none may.
    `for_graph` is for calls that will be captured, which eager ones must not decline by size.
    `in_torch` is for `torch.sdpa`, which cannot tell a host's opt-in backend from a program's call.
    """
    declined = set() if for_graph else dispatcher.declined
    plans, thread = dispatcher.plans, stock.thread
    plain, restriction_of, by_shortcut = context.PLAIN, context.restriction, stock.by_shortcut
    is_any_autocast_on, has_torch_site = context.is_any_autocast_on, stock.kernels_of_ours
    flash, efficient = torch._C._get_flash_sdp_enabled, torch._C._get_mem_efficient_sdp_enabled
    cudnn, math = torch._C._get_cudnn_sdp_enabled, torch._C._get_math_sdp_enabled
    priorities = getattr(torch._C, "_get_sdp_priority_order", tuple)  # An older torch has none.

    def route(  # noqa: C901
        function: Sdpa,
        /,
        query: Any = None,  # With defaults, so that it is SDPA that names a missing argument.
        key: Any = None,
        value: Any = None,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        **unknown: object,
    ) -> Tensor | None:
        signature: tuple[Any, ...] | None = None
        outline: tuple[Any, ...] | None = None
        plan = steps = None
        try:
            autocast = is_any_autocast_on() and context.autocast_dtype(query)
            try:
                if type(query) in plain and type(key) in plain:
                    # `context.outline`, written out.
                    outline = (query.shape, key.shape, query.dtype, query.get_device())
                    if autocast:
                        outline = (outline, autocast)
                is_declined = outline in declined
                restriction = None if is_declined else restriction_of(query, key, value, attn_mask)
            except RuntimeError:  # A nested tensor has no shape, and only SDPA can take it.
                is_declined, restriction = False, context.WATCHED
            if not is_declined:
                backends = (flash(), efficient(), math())
                if unknown:
                    restriction = UNKNOWN_KEYWORD
                elif restriction is None or restriction is context.RECORDED:
                    is_chosen = in_torch and False in backends
                    restriction = BACKEND_CHOSEN if is_chosen else site_restriction or restriction
                if restriction not in UNSIZED:
                    # Plans outlive the call, so this holds no object of the program's.
                    signature = (
                        outline,
                        restriction,
                        value.shape,
                        query.stride(),
                        key.stride(),
                        value.stride(),
                        None if attn_mask is None else _layout(attn_mask),
                        not dropout_p,
                        not is_causal,
                        not enable_gqa,
                        backends,
                        cudnn(),
                        function is SDPA,
                        compiled,
                        is_replayed(),
                        *priorities(),
                    )
                elif isinstance(query, Tensor):  # Only a repair can apply, and it needs no sizes.
                    head_dim = context.last_size(query)
                    signature = (restriction, head_dim, query.dtype, query.get_device(), autocast)
            # A torch.fx proxy has no dtype or device yet, so it gets no signature either.
            if signature is not None:
                plan = plans.get(signature, UNDECIDED)
            if plan is UNDECIDED and outline:
                steps = _decode_outline(query, key, autocast)
                if steps in declined:
                    dispatcher.decline(outline)  # For the layers that follow.
                    plan = None
            if plan is not None:
                call = SdpaCall(
                    query,
                    key,
                    value,
                    attn_mask,
                    dropout_p,
                    is_causal,
                    scale,
                    enable_gqa,
                    restriction,
                    function,
                    unknown,
                    compiled,
                )
                if autocast:
                    call.cast()
        except (TypeError, AttributeError, IndexError, ValueError, RuntimeError) as error:
            if devices.is_out_of_memory(error):
                raise
            return None  # Arguments that SDPA refuses too, so the stock call will say why.
        if plan is UNDECIDED:
            plan = dispatcher.plan_for(call, signature, steps or outline)
            if plan is None:
                if steps in declined:
                    dispatcher.decline(outline)
                # A first call goes through SDPA itself, which passes torch's warnings on to Python.
                return None
        if plan is not None:
            if not has_torch_site:
                return plan(call)  # type: ignore[no-any-return]
            before, thread.is_in_decided_call = thread.is_in_decided_call, True
            try:  # `thread.as_decided`, written out to spare a call.
                return plan(call)  # type: ignore[no-any-return]
            finally:
                thread.is_in_decided_call = before
        if has_torch_site and function is SDPA and outline and not (autocast or unknown):
            return by_shortcut(
                query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
            )
        return None

    return route
