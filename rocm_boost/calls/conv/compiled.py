"""A 3-D convolution under `torch.compile`.

Tracing only decides whether our op goes in the graph. The op routes each call when it runs, so no
cached graph can outlive a kill switch. A repair is traced as it is, and autograd follows it.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from rocm_boost.calls import context, tracing
from rocm_boost.calls.conv import eager
from rocm_boost.calls.conv.arguments import geometry_of
from rocm_boost.calls.conv.call import Border, Conv3dCall
from rocm_boost.dispatch.decision import PatchKind
from rocm_boost.hardware import devices
from rocm_boost.ops.conv_geometry import Geometry
from rocm_boost.ops.layout import empty_volume, volume_order
from rocm_boost.ops.patch_embedding import embed_patches
from rocm_boost.state import process
from rocm_boost.tuning import conditions


def route(
    site: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int] | str,
    dilation: Sequence[int],
    groups: int,
) -> Tensor | None:
    """Takes the arguments of torch's `conv3d`. None means that the stock call should run."""
    kernel = [operator.index(size) for size in weight.shape[2:]]
    geometry = geometry_of(kernel, stride, padding, dilation)
    if geometry is None or groups != 1:
        return None
    return route_call(site, Conv3dCall(x, weight, bias, geometry))


def route_call(site: str, call: Conv3dCall) -> Tensor | None:
    restriction = context.traced_restriction(call.x, call.weight, call.bias, call.cached)
    if restriction not in (None, context.GRADIENTS):
        return None
    call = call.cast()
    stride, padding, dilation, causal_padding = call.geometry
    # These few are fixed by the model, so the graph may depend on them.
    numbers = [*stride, *padding, *dilation, causal_padding, call.border.width]
    form = (tuple(operator.index(n) for n in numbers), call.border.mode, call.pads_first)
    tracing.note(call.x, call.weight, call.bias, call.cached)
    is_wanted, is_repair, channels_last, for_graph = _who_may_take(
        site, call.bias is not None, restriction, *form
    )
    if is_repair:
        return embed_patches(call.joined(), call.weight, call.bias, call.geometry, channels_last)
    if not is_wanted:
        return None
    tensors = (call.x, call.weight, call.bias, call.cached)
    output: Tensor = _conv3d(*tensors, *form, site, channels_last, for_graph)
    return output


def _call_of(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cached: Tensor | None,
    numbers: Sequence[int],
    mode: str,
    pads_first: bool,
) -> Conv3dCall:
    """An op takes only plain values, so `numbers` holds the geometry and the border's width."""
    geometry = Geometry(tuple(numbers[:3]), tuple(numbers[3:6]), tuple(numbers[6:9]), numbers[9])
    return Conv3dCall(
        x, weight, bias, geometry, None, pads_first, cached, Border(numbers[10], mode)
    )


@context.traced_as_constant
def _who_may_take(
    site: str,
    has_bias: bool,
    restriction: str | None,
    numbers: Sequence[int],
    mode: str,
    pads_first: bool,
) -> tuple[bool, bool, bool, bool]:
    """Whether a patch may, a repair must, the output has channels last, and it is captured."""
    dispatcher, nobody = process.dispatchers[site], (False, False, False, False)

    def answer() -> tuple[bool, bool, bool, bool]:
        try:
            x, weight, *others = (layout.blank() for layout in traced.layouts)
        except RuntimeError as error:
            if devices.is_out_of_memory(error):
                return nobody
            raise
        bias = others.pop(0) if has_bias else None
        call = _call_of(x, weight, bias, next(iter(others), None), numbers, mode, pads_first)
        call.restriction = restriction
        spec = call.describe()
        # Only our op can take over when the stock call runs out of memory.
        is_large = spec.device.is_gpu and 2 * spec.stock_bytes > devices.free_memory(x.get_device())
        is_decided = traced.is_fixed and not is_large
        kind = dispatcher.when_tracing(lambda: spec, lambda: call, is_fixed=is_decided)
        return kind is not None, kind is PatchKind.REPAIR, spec.channels_last, traced.is_replayed

    with tracing.noted() as traced:
        return (dispatcher.safely(answer) if traced.layouts else None) or nobody


@torch.library.custom_op("rocm_boost::routed_conv3d", mutates_args=())
def _conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cached: Tensor | None,
    numbers: Sequence[int],
    mode: str,
    pads_first: bool,
    site: str,
    channels_last: bool,
    for_graph: bool,
) -> Tensor:
    call = _call_of(x, weight, bias, cached, numbers, mode, pads_first)
    with conditions.warm_up_for_graph() if for_graph else contextlib.nullcontext():
        output = eager.run(process.dispatchers[site], call, call.stock)
    # The compiler was promised these strides.
    return output.contiguous(memory_format=volume_order(channels_last))


@_conv3d.register_fake
def _empty_output(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cached: Tensor | None,
    numbers: Sequence[int],
    mode: str,
    pads_first: bool,
    site: str,
    channels_last: bool,
    for_graph: bool,
) -> Tensor:
    call = _call_of(x, weight, bias, cached, numbers, mode, pads_first)
    size = call.geometry.output_size(call.joined().shape[2:], weight.shape[2:])
    return empty_volume(x, (x.size(0), weight.size(0), *size), channels_last)
