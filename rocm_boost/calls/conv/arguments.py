"""Reads the arguments of torch's `conv3d`, and hands the call to the dispatcher."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rocm_boost.calls import context
from rocm_boost.calls.conv import eager
from rocm_boost.calls.conv.call import Conv3dCall
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.ops.conv_geometry import Geometry, triple

_GROUPED = "a grouped convolution"
_NO_GEOMETRY = "uneven padding, or a tensor that is not dense"


def route(
    dispatcher: Dispatcher,
    stock: Callable[[], Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    # Under `torch.jit.trace` a size is a tensor, and the trace would record our reading it.
    if eager.thread.is_in_decided_call or torch._C._is_tracing():
        return stock()
    if groups != 1:
        dispatcher.decline_all(_GROUPED)
        return stock()
    is_dense = (x.is_cuda or x.is_cpu) and _is_strided(x) and _is_strided(weight)
    geometry = geometry_of(weight.shape[2:], stride, padding, dilation) if is_dense else None
    if geometry is None:
        dispatcher.decline_all(_NO_GEOMETRY)
        return stock()
    restriction = context.restriction(x, weight, bias)
    if x.ndim != 4:
        return eager.run(dispatcher, Conv3dCall(x, weight, bias, geometry, restriction), stock)
    call = Conv3dCall(x[None], weight, bias, geometry, restriction)
    return eager.run(dispatcher, call, lambda: stock()[None]).squeeze(0)


def geometry_of(
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int] | str,
    dilation: Sequence[int],
) -> Geometry | None:
    """None for a named padding that is uneven, or that torch refuses."""
    stride, dilation = triple(stride), triple(dilation)
    if not isinstance(padding, str):
        return Geometry(stride, triple(padding), dilation)
    if padding == "valid":
        return Geometry(stride, (0, 0, 0), dilation)
    spans = [(size - 1) * gap for size, gap in zip(kernel, dilation, strict=False)]
    if padding != "same" or stride != (1, 1, 1) or any(span % 2 for span in spans):
        return None
    return Geometry(stride, tuple(span // 2 for span in spans), dilation)


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested
