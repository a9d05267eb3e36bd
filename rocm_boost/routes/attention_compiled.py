"""The attention route under `torch.compile`.

Tracing only decides whether to put our custom op in the graph. The op routes each call when it
runs, so no length is baked in, and no cached graph can outlive a kill switch.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rocm_boost.hardware import devices
from rocm_boost.ops.launch_check import PROBE_TOKENS, backend_for
from rocm_boost.ops.layout import laid_out_like
from rocm_boost.patching.router import REPAIR, routers
from rocm_boost.routes import context
from rocm_boost.routes.attention_backends import backend_is_chosen
from rocm_boost.routes.attention_call import (
    SDPA,
    UNKNOWN_KEYWORD,
    AttentionCall,
    Sdpa,
    is_regular,
    math_bytes,
)
from rocm_boost.routes.attention_eager import eager_route
from rocm_boost.routes.attention_rescue import SURE_TO_FIT, launch_failures
from rocm_boost.routes.facts import Attention, dtype_name


def route_traced(
    seam: str,
    restriction: str | None,
    function: Sdpa,
    /,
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
    circumstance = context.traced_circumstance(query, key, value, attn_mask) or restriction
    if function is not SDPA:  # Our op could not call it.
        circumstance = context.WATCHED
    if unknown:
        circumstance = UNKNOWN_KEYWORD
    regular = circumstance is None and is_regular(query, key, value, enable_gqa)
    opaque = circumstance is None and not dropout_p
    about = (
        query.device,
        context.autocast_dtype(query) or query.dtype,
        # These few are fixed by the model, so the graph may depend on them.
        operator.index(query.size(-1)),
        operator.index(query.size(1)) if regular else 1,
        operator.index(key.size(1)) if regular else 1,
        attn_mask is not None,
        bool(is_causal),
        None if regular and not dropout_p else circumstance or "dropout, or an unusual shape",
    )
    room = _room_for_math(seam, *about) if opaque else None
    kind = _kind(seam, room is not None and _may_exceed(math_bytes(query, key), room), *about)
    if kind is None or not (opaque or kind == REPAIR):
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
    ).cast()
    if not opaque:  # Autograd, a random stream or an exporter must see each step.
        return call.unfused(rows=None)
    # SDPA also takes a tensor or a NumPy number, and a custom op does not.
    options = (bool(is_causal), None if scale is None else float(scale), bool(enable_gqa))
    output: Tensor = _attention(*call.inputs(), call.mask, *options, seam)
    return output


def _may_exceed(needed: int, room: int) -> bool:
    """True for a length that is not fixed. Comparing it would tie the graph to a range."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return not statically_known_true(needed <= room)


@context.traced_as_constant
def _room_for_math(seam: str, where: torch.device, dtype: torch.dtype, *about: Any) -> int | None:
    """The bytes up to which the math kernel is left to the compiler. None if that is no worry."""

    def room() -> int | None:
        facts = _describe(where, dtype, *about)
        if not routers[seam].has_rescue_for(facts.device):
            return None
        empty = functools.partial(torch.empty, dtype=dtype, device=where)
        query, key = (
            empty(1, n, PROBE_TOKENS, facts.head_dim) for n in (facts.heads, facts.kv_heads)
        )
        mask = empty(PROBE_TOKENS, PROBE_TOKENS) if facts.masked else None
        backend = backend_for(query, key, key, mask, facts.causal, facts.heads != facts.kv_heads)
        if backend != "math" and not facts.unusual:
            return None
        # The graph will run beside activations that are not there yet.
        return max(devices.free_memory(facts.device.index) // 4, SURE_TO_FIT)

    return routers[seam].safely(room)


@context.traced_as_constant
def _kind(seam: str, oversized: bool, where: torch.device, *about: Any) -> str | None:
    def describe() -> Attention:
        facts = _describe(where, *about)
        fails = routers[seam].has_rescue_for(facts.device) and launch_failures(facts.device, where)
        return dataclasses.replace(facts, cannot_launch=bool(fails), oversized=oversized)

    return routers[seam].when_tracing(describe)


def _describe(
    where: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    heads: int,
    kv_heads: int,
    masked: bool,
    causal: bool,
    unusual: str | None,
) -> Attention:
    with torch._C._DisableTorchDispatch():  # An exporter would record the tensor.
        index = torch.empty(0, device=where).get_device()
    return Attention(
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


@functools.cache
def _route_for(seam: str) -> Callable[..., Tensor | None]:
    return eager_route(routers[seam], compiled=True)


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
    output = _route_for(seam)(SDPA, *arguments)
    if output is None:
        output = AttentionCall(*arguments, None, SDPA).stock()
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
