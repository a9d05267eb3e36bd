"""Does torch's fused attention launch on a card? Small enough to run inside a user's program."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from rocm_boost import log
from rocm_boost.hardware import devices

PROBE_TOKENS = 128
_NO_BACKEND = "no backend"


def backend_for(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool = False,
    grouped: bool = False,
) -> str:
    """The backend that SDPA would pick, as in `flash` or `math`."""
    try:
        with torch._C._DisableTorchDispatch():
            choice = torch._fused_sdp_choice(
                query, key, value, mask, 0.0, causal, enable_gqa=grouped
            )
    except (RuntimeError, TypeError):  # The stock call will say why.
        return _NO_BACKEND
    return SDPBackend(choice).name.lower().removesuffix("_attention")


def failing_backends(
    sdpa: Callable[..., Tensor], where: torch.device, dtype: torch.dtype
) -> dict[str, str]:
    """Each fused backend that fails, with the cause. A check that cannot run blames none."""
    current = torch.cuda.current_device() if where.type == "cuda" else devices.CPU
    # The program's own 16-bit kernels, which it would load anyway. Not all of them take fp32.
    dtype = dtype if dtype == torch.bfloat16 else torch.float16
    outcome: Future[dict[str, str]] = Future()

    def check() -> None:
        try:
            outcome.set_result(_check(sdpa, where, dtype, current))
        except BaseException as error:
            outcome.set_exception(error)

    try:
        # A new thread is outside the program's modes, tracers and autocast, and has its own record
        # of the GPU's last error. An executor would refuse the work once the main thread has ended.
        thread = threading.Thread(target=check, name="rocm-boost")
        thread.start()
        thread.join()
        return outcome.result()
    except RuntimeError as error:
        log.debug_once("launch check", "could not check fused attention: %s", log.summary(error))
        return {}


def _check(
    sdpa: Callable[..., Tensor], where: torch.device, dtype: torch.dtype, current: int
) -> dict[str, str]:
    def is_all_ones(tensor: Tensor) -> bool:
        # A failed launch may raise only at the next operation.
        return bool((tensor - 1).abs().max() < 0.1)

    with torch.cuda.device(current):  # torch picks a backend for the current device.
        ones = torch.ones(1, 2, PROBE_TOKENS, 64, dtype=dtype, device=where)
        is_all_ones(ones)  # If this raises, attention is not to blame.
        # A mask steers SDPA from one fused backend to the other.
        masks = (ones.new_zeros(1, 1, PROBE_TOKENS, PROBE_TOKENS), None)
        backends = {backend_for(ones, ones, ones, mask): mask for mask in masks}
        failures = {}
        for backend in backends.keys() - {"math", _NO_BACKEND}:
            try:
                if not is_all_ones(sdpa(ones, ones, ones, backends[backend])):
                    failures[backend] = "its output is wrong"
            except RuntimeError as error:
                if devices.is_out_of_memory(error):
                    raise
                failures[backend] = log.summary(error)
        return failures
