"""Dequantises a GGUF tensor in one pass, with the same bits as Diffusers."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_boost.ops.gguf_formats import FORMATS, GROUP
from rocm_boost.ops.gguf_kernel import gguf_kernel
from rocm_boost.ops.launch import Launch, LaunchCache

_GROUPS, _WARPS = 256, 4

_launches = LaunchCache()


def dequantize(data: Tensor, quant_type: str, dtype: torch.dtype) -> Tensor:
    """`data` is contiguous, aligned uint8, not empty, with whole blocks in its last dimension."""
    block = FORMATS[quant_type]
    *leading, nbytes = data.shape
    out = data.new_empty((*leading, nbytes // block.nbytes * block.values), dtype=dtype)
    tensors = (data, out)
    if not _launches.repeat(quant_type, tensors):
        groups = out.numel() // GROUP
        constants = (quant_type, block.values, block.nbytes, block.alignment, _GROUPS)
        options = {"num_warps": _WARPS, "enable_fp_fusion": False}
        launch = Launch(gguf_kernel, -(-groups // _GROUPS), (*tensors, groups, *constants), options)
        _launches.run([launch], quant_type, tensors)
    return out
