"""Finds the calls that torch itself cannot make, and tells the router so.

Either the fused kernel does not launch, or there is none and the score matrix does not fit.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from rocm_boost import log
from rocm_boost.hardware import devices
from rocm_boost.hardware.devices import Device
from rocm_boost.ops import launch_check
from rocm_boost.patching import ledger
from rocm_boost.patching.plans import run_stock
from rocm_boost.patching.router import UNDECIDED, Router
from rocm_boost.routes import context
from rocm_boost.routes.attention_call import SDPA, UNSIZED, AttentionCall
from rocm_boost.routes.facts import Attention
from rocm_boost.tuning.trial import Runner

SURE_TO_FIT = 16 * 2**20
"""A call of up to so many bytes always stays stock, since pieces would need as many."""
_AMPLE = 8
"""Once a call has found so many times its need free, it asks no more."""
_BOTH_FUSED_BACKENDS = (True, True)


def decide(
    router: Router, signature: Hashable, call: AttentionCall, compiled: bool, outline: Hashable
) -> Runner | None:
    """`Router.decide`, with what torch cannot do among the facts."""

    def step() -> Runner | None:
        device = devices.get(call.query.get_device())
        if not router.has_rescue_for(device):
            return router.decide(signature, call.describe, compiled, outline)
        failures = launch_failures(device, call.query.device, call.query.dtype)
        is_sized = call.circumstance not in UNSIZED
        needed = call.math_bytes() if is_sized else 0
        if not failures and needed <= SURE_TO_FIT:
            # The outline stands for every mask and backend, so all of them must be safe.
            is_safe = is_sized and (device, _BOTH_FUSED_BACKENDS) in ledger.launch_failures
            return router.decide(signature, call.describe, compiled, outline if is_safe else None)
        # The program's own SDPA may call any backend, or need little memory.
        backend = call.backend() if is_sized and call.function is SDPA else None
        cannot_launch = backend in failures if backend else bool(failures)
        describe = functools.partial(_describe, compiled, cannot_launch)
        if backend == "math" and needed > SURE_TO_FIT:
            return _ByMemory(router, signature, describe, device, needed).run
        return router.decide(signature, functools.partial(describe, False), call)

    plan = router.plans[signature] = router.safely(step)
    return plan


def _describe(
    compiled: bool, cannot_launch: bool, oversized: bool, call: AttentionCall
) -> Attention:
    facts = call.describe(compiled)
    return dataclasses.replace(facts, cannot_launch=cannot_launch, oversized=oversized)


def launch_failures(device: Device, where: torch.device, dtype: torch.dtype) -> dict[str, str]:
    """The card's fused backends that fail to launch, with the causes. Checked once."""
    known = ledger.launch_failures
    switches = (torch._C._get_flash_sdp_enabled(), torch._C._get_mem_efficient_sdp_enabled())
    for key in ((device, _BOTH_FUSED_BACKENDS), (device, switches)):
        if key in known:
            return known[key]
    if not any(switches) or devices.is_capturing():
        return {}
    failures = known[device, switches] = launch_check.failing_backends(where, dtype)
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

    def __init__(
        self,
        router: Router,
        signature: Hashable,
        describe: Callable[[bool, AttentionCall], Attention],
        device: Device,
        needed: int,
    ) -> None:
        self._router, self._signature, self._describe = router, signature, describe
        self._device, self._needed = device, needed
        self._fits, self._is_close = True, True

    def run(self, call: AttentionCall) -> Tensor:
        if call.dropout_p or (call.circumstance == context.GRADIENTS and _may_be_checkpointed()):
            # Checkpointing makes the call again, and needs the same tensors and random numbers.
            key = (self._device, call.math_bytes())
            if key not in ledger.first_fits:
                ledger.first_fits[key] = self._fits_now()
            return self._run(call, oversized=not ledger.first_fits[key])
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

    def _run(self, call: AttentionCall, *, oversized: bool) -> Tensor:
        signature = (self._signature, oversized)
        plan = self._router.plans.get(signature, UNDECIDED)
        if plan is UNDECIDED:
            plan = self._router.decide(
                signature, functools.partial(self._describe, oversized), call
            )
        output: Tensor = (plan or run_stock)(call)
        return output.contiguous() if oversized else output  # As the math kernel's output is.


def _may_be_checkpointed() -> bool:
    """Checkpointing sets hooks for saved tensors. An older torch cannot say if any are set."""
    hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return hooks is None or hooks(True) is not None
