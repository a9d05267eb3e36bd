"""Fused attention lays its output out like its query, and a caller's `view` may rely on that."""

from __future__ import annotations

import torch
from torch import Tensor


def laid_out_like(query: Tensor, output: Tensor) -> Tensor:
    """`output` with the strides of `torch.empty_like(query)`, copied only if it must be."""
    strides = torch.empty_like(query, device="meta").stride()
    pairs = zip(output.shape, output.stride(), strides, strict=True)
    if all(size == 1 or found == wanted for size, found, wanted in pairs):
        return output
    return torch.empty_like(query).copy_(output)
