"""A linear layer under `torch.compile`. Tracing only decides whether our op goes in the graph."""

from __future__ import annotations

import functools
import operator

import torch
from torch import Tensor

from rocm_boost.calls import context
from rocm_boost.calls.linear.call import HostsPath, spec_of, why_unsupported
from rocm_boost.calls.linear.eager import Route, eager_route
from rocm_boost.dispatch.site import no_objection
from rocm_boost.state import process


def route_traced(
    site: str, hosts_path: HostsPath, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor | None:
    if context.traced_restriction(x, weight, bias) or why_unsupported(x, weight, bias):
        return None
    n, k = operator.index(weight.size(0)), operator.index(weight.size(1))
    if hosts_path(x, weight, bias):
        return None
    if not _is_wanted(site, x.get_device(), x.dtype, n, k, bias is not None):
        return None
    output: Tensor = _linear(x, weight, bias, site)
    return output


@context.traced_as_constant
def _is_wanted(site: str, index: int, dtype: torch.dtype, n: int, k: int, bias: bool) -> bool:
    dispatcher = process.dispatchers[site]
    describe = functools.partial(spec_of, dispatcher, index, dtype, (1, n, k), bias, compiled=True)
    return dispatcher.when_tracing(describe) is not None


@functools.cache
def _route_at(site: str) -> Route:
    return eager_route(process.dispatchers[site], no_objection, compiled=True)


@torch.library.custom_op("rocm_boost::routed_linear", mutates_args=())
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, site: str) -> Tensor:
    output = _route_at(site)(x, weight, bias)
    return (torch.nn.functional.linear(x, weight, bias) if output is None else output).contiguous()


@_linear.register_fake
def _empty_output(x: Tensor, weight: Tensor, bias: Tensor | None, site: str) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.size(0))
