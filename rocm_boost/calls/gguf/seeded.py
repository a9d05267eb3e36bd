"""Valid GGUF blocks out of random bytes."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_boost.ops.gguf_formats import FORMATS


def with_finite_scales(data: Tensor, quant_type: str, largest: float = 0.01) -> Tensor:
    """Give every block finite scales that are not 0. One random float16 in 32 is not finite."""
    block = FORMATS[quant_type]
    blocks = data.view(-1, block.nbytes)
    floats = blocks.view(torch.bfloat16 if quant_type == "BF16" else torch.float16)
    for offset in block.scales_at:
        floats[:, offset // 2] = (blocks[:, offset].float() - 127.5) * (largest / 128)
    return data
