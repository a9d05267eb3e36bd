"""From a host's causal convolution layer to the dispatcher, before the layer pads its input."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rocm_boost.calls import context
from rocm_boost.calls.conv import eager, torch_kernel
from rocm_boost.calls.conv.call import NO_BORDER, Border, Conv3dCall
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.ops.conv_geometry import Geometry


def is_plain(layer: Any, x: object, cached: object) -> bool:
    """Whether, once it has padded, the layer makes torch's own convolution and nothing else."""
    if type(x) not in context.PLAIN or not isinstance(x, Tensor) or x.ndim != 5:
        return False
    if cached is not None and not (type(cached) is Tensor and cached.ndim == 5):
        return False
    if layer.groups != 1 or layer.padding != (0, 0, 0) or layer.padding_mode != "zeros":
        return False
    # A parametrised weight is computed each time that it is read.
    is_own = "weight" in layer._parameters and "_conv_forward" not in layer.__dict__
    return is_own and _is_unpatched(type(layer))


@context.traced_as_constant
def _is_unpatched(kind: Any) -> bool:
    return (
        functional.conv3d is torch_kernel.TORCHS_FUNCTION
        and torch_kernel.is_torchs_own(torch.nn.Conv3d.forward)
        and torch_kernel.is_torchs_own(kind._conv_forward)
        and not torch_kernel.has_programs_kernel()
    )


def route_at(dispatcher: Dispatcher) -> Callable[..., Tensor]:
    site = dispatcher.site.name

    def route(
        layer: Any,
        x: Tensor,
        geometry: Geometry,
        stock: Callable[[], Tensor],
        cached: Tensor | None = None,
        border: Border = NO_BORDER,
    ) -> Tensor:
        """`stock` is the layer's own code. Calls that it is left with may reach torch's site."""
        call = Conv3dCall(x, layer.weight, layer.bias, geometry, None, True, cached, border)
        if torch.compiler.is_dynamo_compiling():
            from rocm_boost.calls.conv import compiled

            output = compiled.route_call(site, call)
            if output is not None:
                return output
            if context.traced_restriction(x, call.weight, call.bias, cached):
                return stock()
            return call.stock(torch_kernel.TORCHS_FUNCTION)  # `stock` would be decided twice.
        if restriction := context.restriction(x, call.weight, call.bias, cached):
            dispatcher.decline_all(restriction)
            return stock()
        if not (dispatcher.is_active and (x.is_cuda or x.is_cpu)):
            return stock()
        # The only mode that gets here is `torch.set_default_device`, which changes no result. It
        # sends each read of a size through Python, and our kernel would lose its trial by that.
        with torch._C.DisableTorchFunction():
            call = call.cast() if context.is_any_autocast_on() else call
            return eager.run(dispatcher, call, stock)

    return route
