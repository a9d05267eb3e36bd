"""What the launchers of our Triton kernels share: input checks, and the launch itself."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocm_boost.ops import portable

DTYPES = (torch.float16, torch.bfloat16)
_INTERPRETED = bool(portable.INTERPRETED)


class Launch(NamedTuple):
    """A kernel call as data, so that it can also be compiled for a GPU that is not here."""

    kernel: Any
    programs: int
    args: tuple[Any, ...]
    options: dict[str, int]

    def run(self, device_index: int) -> None:
        # Triton launches on the current device, wherever the tensors are.
        if device_index < 0 or device_index == torch.cuda.current_device():
            self.kernel[(self.programs,)](*self.args, **self.options)
        else:
            with torch.cuda.device(device_index):
                self.kernel[(self.programs,)](*self.args, **self.options)


def check_operands(**operands: Tensor | None) -> None:
    """Require one 16-bit dtype, one device that can run Triton, and no need for gradients."""
    lead_name, lead = next(iter(operands.items()))
    assert lead is not None
    dtype, device = lead.dtype, lead.device
    if dtype not in DTYPES:
        raise ValueError(f"{lead_name} must be float16 or bfloat16, not {dtype}")
    for name, tensor in operands.items():
        if tensor is None:
            continue
        if tensor.dtype != dtype or tensor.device != device:
            raise ValueError(
                f"{name} is {tensor.dtype} on {tensor.device}, "
                f"but {lead_name} is {dtype} on {device}"
            )
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} needs gradients, which this kernel lacks: use torch.no_grad()"
            )
    if not (lead.is_cuda or (_INTERPRETED and lead.is_cpu)):
        raise ValueError(
            f"{lead_name} is on {device}: use a GPU, or set TRITON_INTERPRET=1 to simulate one"
        )


def check_tile(tile: tuple[int, ...], blocks: tuple[int, ...], warps: int, stages: int) -> None:
    if min(blocks) < 16 or min(warps, stages) < 1 or any(n & (n - 1) for n in (*blocks, warps)):
        raise ValueError(
            f"{tile} needs blocks that are powers of two from 16, "
            "warps that are a power of two, and at least one stage"
        )
