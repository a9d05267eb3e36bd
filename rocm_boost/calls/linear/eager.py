"""From an eager call of a linear layer to the dispatcher."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from rocm_boost.calls import context
from rocm_boost.calls.linear.call import HostsPath, LinearCall
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.tuning.conditions import is_replayed

Route = Callable[[Tensor, Tensor, Tensor | None], Tensor | None]
"""Takes the input, the weight and the bias. If it returns None, the caller makes the stock call."""


def eager_route(dispatcher: Dispatcher, hosts_path: HostsPath, *, for_graph: bool = False) -> Route:
    """`for_graph` is for calls that will be captured, which eager ones must not decline by size."""
    declined, plan_for = set() if for_graph else dispatcher.declined, dispatcher.plan_for
    plain, restriction_of = context.PLAIN, context.restriction
    is_any_autocast_on = context.is_any_autocast_on

    def route(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        try:
            outline = None
            if type(x) in plain and type(weight) in plain:
                outline = (x.shape, weight.shape, x.dtype, x.get_device())
                if outline in declined:
                    return None
            if restriction := restriction_of(x, weight, bias):
                dispatcher.decline_all(restriction)
                return None
            signature = (
                outline,
                weight.dtype,
                bias is not None and (bias.shape, bias.dtype, bias.stride(), bias.device),
                x.is_meta,
                weight.device,
                x.is_contiguous() and weight.is_contiguous(),
                is_any_autocast_on() and context.autocast_dtype(x),
                is_replayed(),
            )
        except (AttributeError, RuntimeError, TypeError):
            return None  # Not tensors that we know. The stock call copes, or says why not.
        call = LinearCall(x, weight, bias, dispatcher, hosts_path)
        plan = plan_for(call, signature, outline)
        return None if plan is None else plan(call)  # type: ignore[no-any-return,unused-ignore]

    return route
