"""Finds the SDPA calls that torch itself cannot make.

Either the fused kernel does not launch, or there is none and the score matrix does not fit.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rocm_boost import log
from rocm_boost.calls import context
from rocm_boost.calls.sdpa import stock
from rocm_boost.hardware import devices
from rocm_boost.hardware.devices import Device
from rocm_boost.ops import launch_check
from rocm_boost.state import process
from rocm_boost.tuning.trial_call import Runner

if TYPE_CHECKING:
    from rocm_boost.calls.sdpa.call import SdpaCall

SURE_TO_FIT = 16 * 2**20
"""A call of up to so many bytes always stays stock, since pieces would need as many."""
_AMPLE = 8
"""Once a call has found so many times its need free, it stops asking for the free memory."""
_BOTH_FUSED_BACKENDS = (True, True)

RunAs = Callable[[Any, Hashable], Any]


def preflight(call: SdpaCall, device: Device, run_as: RunAs) -> Runner | None:
    """Notes on the call what torch cannot do. Returns a runner if the free memory must decide."""
    failures = launch_failures(device, call.query.device, call.query.dtype)
    needed = call.math_bytes() if call.is_sized else 0
    if not failures and needed <= SURE_TO_FIT:
        # Another mask or backend could still fail, unless both fused backends have been checked.
        is_checked = (device, _BOTH_FUSED_BACKENDS) in process.launch_failures
        call.may_need_rescue = not (call.is_sized and is_checked)
        return None
    # The program's own SDPA may call any backend, or need little memory.
    backend = call.backend() if call.is_sized and not call.is_replaced else None
    call.may_need_rescue = True
    call.cannot_launch = backend in failures if backend else bool(failures)
    if backend == "math" and needed > SURE_TO_FIT:
        return _ByMemory(run_as, device, needed).run
    return None


def launch_failures(device: Device, where: torch.device, dtype: torch.dtype) -> dict[str, str]:
    """The card's fused backends that fail to launch, with the causes. Checked once."""
    known = process.launch_failures
    switches = (torch._C._get_flash_sdp_enabled(), torch._C._get_mem_efficient_sdp_enabled())
    for key in ((device, _BOTH_FUSED_BACKENDS), (device, switches)):
        if key in known:
            return known[key]
    if not any(switches) or devices.is_capturing():
        return {}
    sdpa = functools.partial(stock.thread.as_decided, stock.SDPA)
    failures = known[device, switches] = launch_check.failing_backends(sdpa, where, dtype)
    if failures:
        log.warn_once(
            ("launch", device),
            "torch's fused attention does not work on %s (%s). attention-fallback stands in, "
            "which is slower; `rocm-boost status` says more",
            *(device.arch, next(iter(failures.values()))),
        )
    return failures


class _ByMemory:
    """A call on the math kernel has two plans, and the free memory chooses between them."""

    def __init__(self, run_as: RunAs, device: Device, needed: int) -> None:
        self._run_as, self._device, self._needed = run_as, device, needed
        self._fits, self._is_close = True, True

    def run(self, call: SdpaCall) -> Tensor:
        if call.dropout_p or (call.restriction == context.GRADIENTS and _may_be_checkpointed()):
            # Checkpointing makes the call again, and needs the same tensors and random numbers.
            key = (self._device, call.math_bytes())
            if key not in process.first_fits:
                process.first_fits[key] = self._fits_now()
            return self._run(call, oversized=not process.first_fits[key])
        if self._fits_now():
            try:
                return self._run(call, oversized=False)
            except RuntimeError as error:
                if not devices.is_out_of_memory(error) or devices.is_capturing():
                    raise
            # The estimate was too low, or the free memory is in fragments.
            self._needed = max(self._needed, devices.free_memory(self._device.index) + 1)
            self._fits, self._is_close = False, True
        return self._run(call, oversized=True)

    def _fits_now(self) -> bool:
        # Asked beforehand, as Windows and APUs page memory out long before they refuse any.
        if self._is_close and not devices.is_capturing():
            free = devices.free_memory(self._device.index)
            self._fits, self._is_close = self._needed <= free, self._needed * _AMPLE > free
        return self._fits

    def _run(self, call: SdpaCall, *, oversized: bool) -> Tensor:
        call.oversized = oversized
        output: Tensor = self._run_as(call, oversized)
        return output


def _may_be_checkpointed() -> bool:
    """Checkpointing sets hooks for saved tensors. An older torch cannot say if any are set."""
    hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return hooks is None or hooks(True) is not None
