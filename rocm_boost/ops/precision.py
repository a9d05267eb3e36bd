"""How coarsely the program lets float32 be multiplied."""

from __future__ import annotations

import torch


def convolutions_allow_tf32() -> bool:
    """`torch.backends.cudnn.allow_tf32`, which can raise beside torch's newer switches."""
    newer = getattr(torch._C, "_get_fp32_precision_getter", None)
    return bool(newer("cuda", "conv") == "tf32" if newer else torch.backends.cudnn.allow_tf32)
