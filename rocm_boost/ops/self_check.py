"""Does torch's attention work on a card? Meant for a child process, which it may crash or hang."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from rocm_boost import log
from rocm_boost.hardware import devices
from rocm_boost.ops.compare import agrees
from rocm_boost.ops.unfused import unfused_attention

FUSED = (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
_HALF = (torch.float16, torch.bfloat16)
_WIDE_HEADS = (384, 512)


def is_right(
    device: str, dtype: torch.dtype, head_dim: int, *, causal: bool = False, masked: bool = False
) -> bool:
    """One SDPA call on whichever backend torch picks, against float64 on the CPU."""
    # torch picks a backend for the current device, wherever the tensors are.
    torch.cuda.set_device(device)
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(3, 1, 4, 333, head_dim, generator=generator).to(dtype)
    mask = torch.rand(1, 1, 333, 333, generator=generator) < 0.7 if masked else None
    query, key, value = inputs.to(device)
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, None if mask is None else mask.to(device), is_causal=causal
    )
    # A missing kernel's error may surface only at the next operation on the GPU.
    output = (output * 1).cpu()
    query, key, value = inputs.double()
    return agrees(output, unfused_attention(query, key, value, mask, causal=causal).to(dtype))


def of_plain_attention(device: str) -> bool | str:
    """Whether it is right, or the error if only the fused kernel fails. A bad card raises."""
    try:
        return is_right(device, torch.float16, 64)
    except RuntimeError as error:
        with sdpa_kernel(SDPBackend.MATH):
            if devices.is_out_of_memory(error) or not is_right(device, torch.float16, 64):
                raise
        return log.summary(error)


def answer_for_fused_attention(device: str) -> Iterator[bool | None]:
    """For `hardware.child`. None means that other programs left too little memory to tell."""
    try:
        yield _each_fused_backend_is_right(device) and _default_dispatch_is_right(device)
    except Exception as error:
        if not devices.is_out_of_memory(error):
            raise
        yield None


def _each_fused_backend_is_right(device: str) -> bool:
    """False too if torch offers none there."""
    offered = False
    cases = itertools.product(FUSED, _HALF, (64, 128), (False, True))
    for backend, dtype, head_dim, causal in cases:
        with sdpa_kernel(backend), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch explains at length why it refuses a backend.
            try:
                if not is_right(device, dtype, head_dim, causal=causal):
                    return False
            except RuntimeError as error:
                if "No available kernel" in str(error) or "No viable backend" in str(error):
                    continue
                raise
        offered = True
    return offered


def _default_dispatch_is_right(device: str) -> bool:
    """The calls that some builds fuse and others do not: wide heads, float32 and masks."""
    return all(
        is_right(device, dtype, head_dim, masked=masked)
        for dtype in (*_HALF, torch.float32)
        for head_dim, masked in ((64, True), (256, False), *((dim, False) for dim in _WIDE_HEADS))
    )
