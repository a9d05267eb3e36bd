"""SDPA under `torch.compile`.

Tracing only decides whether to put our custom op in the graph, by a trial if need be. The op routes
each call when it runs, as eager code does, so no length is baked in, and no cached graph can
outlive a kill switch.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rocm_boost.calls import context, tracing
from rocm_boost.calls.sdpa import masks
from rocm_boost.calls.sdpa.backends import backend_is_chosen, switched_to, switches
from rocm_boost.calls.sdpa.call import UNKNOWN_KEYWORD, SdpaCall, is_regular, math_bytes
from rocm_boost.calls.sdpa.eager import eager_route
from rocm_boost.calls.sdpa.rescue import SURE_TO_FIT, launch_failures
from rocm_boost.calls.sdpa.spec import UNBOUNDED, MaskKind, SdpaSpec
from rocm_boost.calls.sdpa.stock import SDPA, Sdpa, thread
from rocm_boost.calls.words import dtype_name
from rocm_boost.dispatch.decision import PatchKind
from rocm_boost.hardware import devices
from rocm_boost.ops.launch_check import PROBE_TOKENS, backend_for
from rocm_boost.ops.layout import laid_out_like
from rocm_boost.state import process
from rocm_boost.tuning import conditions

_NOTHING = contextlib.nullcontext()


def route_traced(
    site: str,
    sites_restriction: str | None,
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
    restriction = context.traced_restriction(query, key, value, attn_mask) or sites_restriction
    if function is not SDPA:  # Our op could not call it.
        restriction = context.WATCHED
    if unknown:
        restriction = UNKNOWN_KEYWORD
    regular = restriction is None and is_regular(query, key, value, enable_gqa)
    can_be_one_op = restriction is None and not dropout_p
    about = (
        query.device,
        context.autocast_dtype(query) or query.dtype,
        # These few are fixed by the model, so the graph may depend on them.
        operator.index(query.size(-1)),
        operator.index(query.size(1)) if regular else 1,
        operator.index(key.size(1)) if regular else 1,
        attn_mask is not None,
        bool(is_causal),
        None if regular and not dropout_p else restriction or "dropout, or an unsupported shape",
    )
    oversized = can_be_one_op and _may_not_fit(site, query, key, value, bool(enable_gqa), about)
    if regular and can_be_one_op:
        tracing.note(query, key, value, attn_mask)
    is_wanted, is_repair, for_graph = _who_may_take(site, oversized, *about)
    if not (is_repair or (is_wanted and can_be_one_op)):
        return None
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
    ).cast()
    if not can_be_one_op:  # Autograd, a random stream or an exporter must see each step.
        return call.unfused(rows=None)
    # SDPA also takes a tensor or a NumPy number, and a custom op does not.
    options = (bool(is_causal), None if scale is None else float(scale), bool(enable_gqa))
    backends = _chosen_backends()
    output: Tensor = _attention(
        *call.inputs(), call.mask, *options, site, oversized, backends, for_graph
    )
    return output


def _may_not_fit(
    site: str, query: Tensor, key: Tensor, value: Tensor, grouped: bool, about: tuple[Any, ...]
) -> bool:
    """True for any length that is not fixed. Comparing it would tie the graph to a range."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if query.ndim < 2 or statically_known_true(query.size(-2) == 1):  # A decode step is small.
        return False
    could_fuse = value.ndim == 4 and is_regular(query, key, key, grouped)
    room = _room_for_math(site, operator.index(value.size(-1)) if could_fuse else None, *about)
    return room is not None and not statically_known_true(math_bytes(query, key) <= room)


@context.traced_as_constant
def _room_for_math(
    site: str, value_dim: int | None, where: torch.device, dtype: torch.dtype, *about: Any
) -> int | None:
    """The bytes up to which the math kernel is left to the compiler.

    None if a fused kernel takes the call, or no patch could rescue it.
    `value_dim` is None for a shape that no fused kernel takes.
    """

    def is_fused(spec: SdpaSpec, value_dim: int) -> bool:
        empty = functools.partial(torch.empty, dtype=dtype, device=where)
        query = empty(1, spec.heads, PROBE_TOKENS, spec.head_dim)
        key, value = (
            empty(1, spec.kv_heads, PROBE_TOKENS, dim) for dim in (spec.head_dim, value_dim)
        )
        mask = empty(PROBE_TOKENS, PROBE_TOKENS) if spec.masked else None
        grouped = spec.heads != spec.kv_heads
        return backend_for(query, key, value, mask, spec.causal, grouped) != "math"

    def room() -> int | None:
        spec = _describe(where, dtype, *about)
        if not process.dispatchers[site].can_rescue(spec.device):
            return None
        if value_dim is not None and is_fused(spec, value_dim):
            return None
        # The graph will run beside activations that are not there yet.
        return max(devices.free_memory(spec.device.index) // 4, SURE_TO_FIT)

    return process.dispatchers[site].safely(room)


@context.traced_as_constant
def _chosen_backends() -> int | None:
    return switches() if backend_is_chosen() else None


@context.traced_as_constant
def _who_may_take(
    site: str, oversized: bool, where: torch.device, dtype: torch.dtype, *about: Any
) -> tuple[bool, bool, bool]:
    """Whether any patch may, whether a repair must, and whether the compiler will capture the call.

    Dynamo cannot compare a `PatchKind`.
    """
    dispatcher = process.dispatchers[site]

    def describe() -> SdpaSpec:
        spec = _describe(where, dtype, *about)
        fails = dispatcher.can_rescue(spec.device) and launch_failures(spec.device, where, dtype)
        spec = dataclasses.replace(spec, cannot_launch=bool(fails), oversized=oversized)
        return _at_its_largest(spec, *traced.layouts) if traced.layouts else spec

    def template() -> SdpaCall:
        spec = describe()
        query, key, value, *mask = (layout.blank() for layout in traced.layouts)
        options = (next(iter(mask), None), 0.0, spec.causal, None, spec.heads != spec.kv_heads)
        return SdpaCall(query, key, value, *options, None, SDPA).cast()

    with tracing.noted() as traced:
        known = template if traced.layouts else None
        kind = thread.as_decided(dispatcher.when_tracing, describe, known, is_fixed=traced.is_fixed)
    return kind is not None, kind is PatchKind.REPAIR, traced.is_replayed


def _at_its_largest(spec: SdpaSpec, *layouts: tracing.Layout) -> SdpaSpec:
    queries, keys = (each.shape[2] if each.is_fixed[2] else UNBOUNDED for each in layouts[:2])
    strided = any(each.strides[2] != spec.head_dim for each in layouts[:3])
    mask = _mask_kind(layouts[3]) if spec.masked and not spec.causal else None
    return dataclasses.replace(spec, queries=queries, keys=keys, strided=strided, mask=mask)


def _mask_kind(layout: tracing.Layout) -> MaskKind | None:
    if len(layout.shape) > 4:
        return None
    empty = torch.empty(0, dtype=layout.dtype, device=layout.device)
    dtype = context.autocast_dtype(empty) or layout.dtype
    return masks.kind_of(layout._replace(dtype=dtype, device=torch.device("meta")).blank())


def _describe(
    where: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    heads: int,
    kv_heads: int,
    masked: bool,
    causal: bool,
    unsupported: str | None,
) -> SdpaSpec:
    with torch._C._DisableTorchDispatch():  # An exporter would record the tensor.
        index = torch.empty(0, device=where).get_device()
    return SdpaSpec(
        devices.get(index),
        dtype_name(dtype),
        head_dim,
        heads=heads,
        kv_heads=kv_heads,
        masked=masked,
        causal=causal,
        unsupported=unsupported,
        backend_is_chosen=backend_is_chosen(),
    )


@functools.cache
def _route_at(site: str, for_graph: bool) -> Callable[..., Tensor | None]:
    return eager_route(process.dispatchers[site], compiled=True, for_graph=for_graph)


# `custom_op` asks `inspect` for this file's module. Without this entry in its cache, it would look
# at every loaded module, which is a quarter of what we add to a host's import.
getattr(inspect, "modulesbyfile", {})[__file__] = __name__


@torch.library.custom_op("rocm_boost::routed_attention", mutates_args=())
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    grouped: bool,
    site: str,
    replaces_math: bool = False,
    backends: int | None = None,
    for_graph: bool = False,
) -> Tensor:
    arguments = (query, key, value, mask, 0.0, causal, scale, grouped)
    with (
        # The compiler drops the program's own `sdpa_kernel`.
        _NOTHING if backends is None else switched_to(backends),
        conditions.warm_up_for_graph() if for_graph else _NOTHING,
    ):
        output = _route_at(site, for_graph)(SDPA, *arguments)
        if output is None:
            output = thread.as_decided(SdpaCall(*arguments, None, SDPA).stock)
    # The compiler was promised these strides, which are the stock kernel's.
    if replaces_math or output.shape != query.shape:
        return output.contiguous()
    return laid_out_like(query, output)


@_attention.register_fake
def _empty_output(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    grouped: bool,
    site: str,
    replaces_math: bool = False,
    backends: int | None = None,
    for_graph: bool = False,
) -> Tensor:
    others = [(*t.shape[:-3], 1) if grouped else t.shape[:-2] for t in (key, value)]
    leading = torch.broadcast_shapes(query.shape[:-2], *others)  # type: ignore[no-untyped-call]
    shape = (*leading, query.size(-2), value.size(-1))
    is_like_query = not replaces_math and shape == query.shape
    return torch.empty_like(query) if is_like_query else query.new_empty(shape)
