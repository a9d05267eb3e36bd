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
from rocm_boost.ops.layout import laid_out_like
from rocm_boost.patching.router import REPAIR, routers
from rocm_boost.routes import context
from rocm_boost.routes.attention_backends import backend_is_chosen
from rocm_boost.routes.attention_call import HOST_ONLY, AttentionCall, is_regular, swap_layout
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
    **unknown: object,
) -> Tensor | None:
    """Like the eager route: SDPA's arguments in, and None where the stock call should run."""
    circumstance = context.traced_circumstance(query, key, value, attn_mask)
    if host_call is not None or unknown:
        circumstance = HOST_ONLY
    heads_at = 2 if token_major else 1
    regular = circumstance is None and is_regular(query, key, value, enable_gqa, heads_at)
    kind = _kind(
        seam,
        devices.CPU if query.device.type == "meta" else query.get_device(),
        context.autocast_dtype(query) or query.dtype,
        # These few are fixed by the model, so the graph may depend on them.
        operator.index(query.size(-1)),
        operator.index(query.size(heads_at)) if regular else 1,
        operator.index(key.size(heads_at)) if regular else 1,
        attn_mask is not None,
        bool(is_causal),
        None if regular and not dropout_p else circumstance or "dropout, or an unusual shape",
    )
    opaque = circumstance is None and not dropout_p
    if kind is None or not (opaque or kind == REPAIR):
        return None
    swapped = token_major and host_call is None
    if swapped:
        query, key, value = swap_layout(query), swap_layout(key), swap_layout(value)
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
        unknown,
    ).cast()
    if opaque:
        options = (bool(is_causal), scale, bool(enable_gqa))
        output: Tensor = _attention(*call.inputs(), call.mask, *options, seam)
    else:  # Autograd, a random stream or an exporter must see each step.
        output = call.unfused(rows=None)
    return swap_layout(output) if swapped else output


@context.traced_as_constant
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
    return laid_out_like(query, output) if output.shape == query.shape else output.contiguous()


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
    others = [(*t.shape[:-3], 1) if grouped else t.shape[:-2] for t in (key, value)]
    leading = torch.broadcast_shapes(query.shape[:-2], *others)  # type: ignore[no-untyped-call]
    shape = (*leading, query.size(-2), value.size(-1))
    return torch.empty_like(query) if shape == query.shape else query.new_empty(shape)
