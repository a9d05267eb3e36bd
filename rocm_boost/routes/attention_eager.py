"""The attention route in eager code. Every call passes here, so a declined one must cost little."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rocm_boost.hardware import devices
from rocm_boost.patching.router import UNDECIDED, Router
from rocm_boost.routes import attention_rescue, context
from rocm_boost.routes.attention_call import SDPA, UNKNOWN_KEYWORD, UNSIZED, AttentionCall, Sdpa


def eager_route(  # noqa: C901 - Each further function call would cost every declined call.
    router: Router, restriction: str | None = None, *, compiled: bool = False
) -> Callable[..., Tensor | None]:
    """The route takes SDPA and its arguments, and returns None where the stock call should run.

    `restriction` is why no speed-up may take the calls that come this way, if none may.
    """
    plans, plain, circumstance_of = router.plans, context.PLAIN, context.circumstance
    is_any_autocast_on = context.is_any_autocast_on
    flash, efficient = torch._C._get_flash_sdp_enabled, torch._C._get_mem_efficient_sdp_enabled
    cudnn, math = torch._C._get_cudnn_sdp_enabled, torch._C._get_math_sdp_enabled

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
        signature: tuple[Any, ...]
        try:
            autocast = is_any_autocast_on() and context.autocast_dtype(query)
            outline = None
            try:
                if type(query) in plain and type(key) in plain:
                    outline = (query.shape, key.shape, query.dtype, query.get_device(), autocast)
                    if outline in plans:
                        return None
                circumstance = circumstance_of(query, key, value, attn_mask)
            except RuntimeError:  # A nested tensor has no shape, and only SDPA can take it.
                circumstance = context.WATCHED
            if unknown:
                circumstance = UNKNOWN_KEYWORD
            elif restriction and circumstance in (None, context.RECORDED):
                circumstance = restriction
            if circumstance not in UNSIZED:
                # Plans outlive the call, so this holds no object of the program's.
                signature = (
                    outline,
                    circumstance,
                    value.shape,
                    query.stride(),
                    key.stride(),
                    value.stride(),
                    attn_mask is None,
                    not dropout_p,
                    not is_causal,
                    not enable_gqa,
                    flash(),
                    efficient(),
                    cudnn(),
                    math(),
                    function is SDPA,
                    compiled,
                )
            elif isinstance(query, Tensor):  # Only a repair can apply, and it asks less.
                head_dim = context.last_size(query)
                signature = (circumstance, head_dim, query.dtype, query.get_device(), autocast)
            else:
                return None  # A torch.fx proxy, say, which has no dtype or device yet.
            plan = plans.get(signature, UNDECIDED)
            if plan is None:
                return None
            call = AttentionCall(
                query,
                key,
                value,
                attn_mask,
                dropout_p,
                is_causal,
                scale,
                enable_gqa,
                circumstance,
                function,
                unknown,
            )
            if autocast:
                call.cast()
        except (TypeError, AttributeError, IndexError, ValueError, RuntimeError) as error:
            if devices.is_out_of_memory(error):
                raise
            return None  # Arguments that SDPA refuses too, so the stock call will say why.
        if plan is UNDECIDED:
            plan = attention_rescue.decide(router, signature, call, compiled, outline)
            if plan is None:
                return None
        output: Tensor = plan(call)
        return output

    return route
