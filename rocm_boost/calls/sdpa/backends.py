"""SDPA's backend switches, which are process-wide."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_SWITCHES = {
    SDPBackend.MATH: torch._C._get_math_sdp_enabled,
    SDPBackend.FLASH_ATTENTION: torch._C._get_flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch._C._get_mem_efficient_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION: torch._C._get_cudnn_sdp_enabled,
}


def backend_is_chosen() -> bool:
    """Whether the program has switched a backend off. An order of priority alone is no choice."""
    cuda: Any = torch.backends.cuda
    all_on = cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled()
    return not (all_on and cuda.math_sdp_enabled())


class _SharedMathBackend:
    """The last thread to leave restores the switches.

    With a `sdpa_kernel` each, overlapping threads would leave the fused kernels off for good.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0
        self._switched = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._switched.enter_context(sdpa_kernel(SDPBackend.MATH))
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._switched.close()


_shared = _SharedMathBackend()


def math_backend() -> AbstractContextManager[object]:
    """A context in which SDPA takes no fused kernel."""
    # Dynamo knows torch's own context, and cannot follow a lock.
    return sdpa_kernel(SDPBackend.MATH) if torch.compiler.is_compiling() else _shared


def switches() -> int:
    """The backends that are on, as one number, which a compiled graph can hold."""
    return sum(is_on() << bit for bit, is_on in enumerate(_SWITCHES.values()))


def switched_to(wanted: int) -> AbstractContextManager[object]:
    if wanted == switches():
        return nullcontext()
    chosen = [backend for bit, backend in enumerate(_SWITCHES) if wanted >> bit & 1]
    return _shared if chosen == [SDPBackend.MATH] else sdpa_kernel(chosen)
