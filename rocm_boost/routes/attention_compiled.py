"""The attention route under `torch.compile`.

Tracing only decides whether to put our custom op in the graph. The op routes each call when it
runs, so no length is baked in, and no cached graph can outlive a kill switch.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import torch
from torch import Tensor

from rocm_boost.hardware import devices
from rocm_boost.patching.router import REPAIR, routers
from rocm_boost.routes import context
from rocm_boost.routes.attention_call import (
    HOST_ONLY,
    AttentionCall,
    backend_is_chosen,
    is_regular,
)
from rocm_boost.routes.attention_eager import eager_route
from rocm_boost.routes.facts import Attention, dtype_name


def route_traced(
    seam: str,
    token_major: bool,
    host_call: Callable[[], Tensor] | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Like the eager route: SDPA's arguments in, and None where the stock call should run."""
    circumstance = context.traced_circumstance(query, key, value, attn_mask)
    if host_call is not None:
        circumstance = HOST_ONLY
    transposed = token_major and host_call is None
    if transposed:
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    regular = circumstance is None and is_regular(query, key, value, enable_gqa)
    kind = _kind(
        seam,
        query.get_device(),
        context.autocast_dtype(query) or query.dtype,
        # These few are fixed by the model, so the graph may depend on them.
        operator.index(query.size(-1)),
        operator.index(query.size(1)) if regular else 1,
        operator.index(key.size(1)) if regular else 1,
        attn_mask is not None,
        bool(is_causal),
        None if regular and not dropout_p else circumstance or "dropout, or an unusual shape",
    )
    if kind is None:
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
        host_call,
    ).cast()
    if circumstance is None and not dropout_p:
        output: Tensor = _attention(*call.inputs(), call.mask, is_causal, scale, enable_gqa, seam)
    elif kind == REPAIR:
        output = call.unfused(rows=None)
    else:
        return None
    return output.transpose(1, 2) if transposed else output


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _kind(
    seam: str,
    index: int,
    dtype: torch.dtype,
    head_dim: int,
    heads: int,
    kv_heads: int,
    masked: bool,
    causal: bool,
    unusual: str | None,
) -> str | None:
    return routers[seam].when_tracing(
        lambda: Attention(
            devices.get(index),
            dtype_name(dtype),
            head_dim,
            heads=heads,
            kv_heads=kv_heads,
            masked=masked,
            causal=causal,
            unusual=unusual,
            backend_is_chosen=backend_is_chosen(),
            compiled=True,
        )
    )


@functools.cache
def _route_for(seam: str) -> Callable[..., Tensor | None]:
    return eager_route(routers[seam], token_major=False, compiled=True)


@torch.library.custom_op("rocm_boost::routed_attention", mutates_args=())
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    grouped: bool,
    seam: str,
) -> Tensor:
    arguments = (query, key, value, mask, 0.0, causal, scale, grouped)
    output = _route_for(seam)(None, *arguments)
    if output is None:
        output = AttentionCall(*arguments, None).stock()
    # The compiler was promised these strides.
    promised = _empty_output(query, key, value, mask, causal, scale, grouped, seam)
    return output if output.stride() == promised.stride() else promised.copy_(output)


@_attention.register_fake
def _empty_output(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    grouped: bool,
    seam: str,
) -> Tensor:
    if is_regular(query, key, value, grouped):
        batch, heads, tokens, head_dim = query.shape
        return query.new_empty(batch, tokens, heads, head_dim).transpose(1, 2)
    others = (*key.shape[:-3], 1) if grouped else key.shape[:-2]
    leading = torch.broadcast_shapes(query.shape[:-2], others)  # type: ignore[no-untyped-call]
    return query.new_empty(*leading, query.size(-2), value.size(-1))
