"""A linear layer under `torch.compile`. Tracing only decides whether our op goes in the graph."""

from __future__ import annotations

import contextlib
import functools
import operator

import torch
from torch import Tensor

from rocm_boost.calls import context, tracing
from rocm_boost.calls.linear.call import HostsPath, LinearCall, spec_of, why_unsupported
from rocm_boost.calls.linear.eager import Route, eager_route
from rocm_boost.dispatch.site import no_objection
from rocm_boost.state import process
from rocm_boost.tuning import conditions


def route_traced(
    site: str, hosts_path: HostsPath, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor | None:
    if context.traced_restriction(x, weight, bias) or why_unsupported(x, weight, bias):
        return None
    n, k = operator.index(weight.size(0)), operator.index(weight.size(1))
    if hosts_path(x, weight, bias):
        return None
    tracing.note(x, weight, bias)
    is_wanted, for_graph = _is_wanted(site, x.get_device(), x.dtype, n, k, bias is not None)
    if not is_wanted:
        return None
    output: Tensor = _linear(x, weight, bias, site, for_graph)
    return output


@context.traced_as_constant
def _is_wanted(
    site: str, index: int, dtype: torch.dtype, n: int, k: int, bias: bool
) -> tuple[bool, bool]:
    """Whether any patch may take the call, and whether the compiler will capture it."""
    dispatcher = process.dispatchers[site]
    describe = functools.partial(spec_of, dispatcher, index, dtype, (1, n, k), bias)

    def template() -> LinearCall:
        x, weight, *biases = (layout.blank() for layout in traced.layouts)
        return LinearCall(x, weight, next(iter(biases), None), dispatcher, no_objection)

    with tracing.noted() as traced:
        known = template if traced.layouts else None
        kind = dispatcher.when_tracing(describe, known, is_fixed=traced.is_fixed)
    return kind is not None, traced.is_replayed


@functools.cache
def _route_at(site: str, for_graph: bool) -> Route:
    return eager_route(process.dispatchers[site], no_objection, for_graph=for_graph)


@torch.library.custom_op("rocm_boost::routed_linear", mutates_args=())
def _linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, site: str, for_graph: bool = False
) -> Tensor:
    with conditions.warm_up_for_graph() if for_graph else contextlib.nullcontext():
        output = _route_at(site, for_graph)(x, weight, bias)
    return (torch.nn.functional.linear(x, weight, bias) if output is None else output).contiguous()


@_linear.register_fake
def _empty_output(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.size(0))
