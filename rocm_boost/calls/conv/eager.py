"""From an eager 3-D convolution to the dispatcher."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Hashable

from torch import Tensor

from rocm_boost.calls import torch_kernels
from rocm_boost.calls.conv.call import Conv3dCall
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.hardware import devices
from rocm_boost.state import process
from rocm_boost.tuning.trial_call import Runner

_MAX_REMEMBERED = 4096
_RETRY_FACTOR = 1.25
"""A call that ran out of memory is tried again once so many times as much is free."""

thread = torch_kernels.Thread()


def run(dispatcher: Dispatcher, call: Conv3dCall, stock: Callable[[], Tensor]) -> Tensor:
    """Make the call. If it runs out of memory, a patch that needs less may make it instead."""
    signature = call.signature()
    if _would_run_out_again(call, signature) and (rescue := _rescue(dispatcher, call, signature)):
        return rescue(call)  # type: ignore[no-any-return]
    plan = dispatcher.plan_for(call, signature)
    try:
        return plan(call) if plan else thread.as_decided(stock)
    except Exception as error:
        if not (
            devices.is_out_of_memory(error) and (rescue := _rescue(dispatcher, call, signature))
        ):
            raise
        traceback.clear_frames(error.__traceback__)  # They hold the padded input.
    if len(process.did_not_fit) >= _MAX_REMEMBERED:
        process.did_not_fit.clear()
    process.did_not_fit[signature] = devices.free_memory(call.x.get_device())
    return rescue(call)  # type: ignore[no-any-return]


def _would_run_out_again(call: Conv3dCall, signature: Hashable) -> bool:
    """Finding out by trying would empty torch's allocator each time."""
    was_free = process.did_not_fit.get(signature) if process.did_not_fit else None
    return (
        was_free is not None
        and devices.free_memory(call.x.get_device()) <= _RETRY_FACTOR * was_free
    )


def _rescue(dispatcher: Dispatcher, call: Conv3dCall, signature: Hashable) -> Runner | None:
    call.oversized = True
    plan = dispatcher.plan_for(call, (signature, "oversized"))
    call.oversized = plan is not None
    return plan
