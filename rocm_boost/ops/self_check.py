"""Does torch's attention work on a card? Meant for a child process, which it may crash or hang."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from rocm_boost.hardware import devices
from rocm_boost.ops.compare import agrees
from rocm_boost.ops.unfused import unfused_attention

FUSED = (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


def is_right(device: str, dtype: torch.dtype, head_dim: int, *, causal: bool = False) -> bool:
    """One SDPA call on whichever backend torch picks, against float64 on the CPU."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(3, 1, 4, 333, head_dim, generator=generator).to(dtype)
    query, key, value = inputs.to(device)
    output = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=causal)
    # A missing kernel's error may surface only at the next operation on the GPU.
    output = (output * 1).cpu()
    query, key, value = inputs.double()
    return agrees(output, unfused_attention(query, key, value, causal=causal).to(dtype))


def answer_for_fused_attention(device: str) -> Iterator[bool | None]:
    """For `hardware.child`. None means that other programs left too little memory to tell."""
    try:
        yield fused_attention_works(device)
    except Exception as error:
        if not devices.is_out_of_memory(error):
            raise
        yield None


def fused_attention_works(device: str) -> bool:
    """Whether torch offers a fused backend there, and each one that it offers is right."""
    offered = False
    cases = itertools.product(FUSED, (torch.float16, torch.bfloat16), (64, 128), (False, True))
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
