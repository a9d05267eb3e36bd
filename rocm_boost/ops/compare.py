"""Whether two outputs agree within rounding, and whether a tensor can tell."""

from __future__ import annotations

import math

import torch
from torch import Tensor

# Relative error over a whole output. Two right kernels differ by about a third of this.
_TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 2e-3}
_ROW_SLACK = 5
BLOCK_ELEMENTS = 2**22
"""Outputs are widened a block at a time, so that comparing needs little memory."""


def is_informative(tensor: Tensor) -> bool:
    """False for a warm-up's zeros or garbage, on which a wrong kernel looks right."""
    if tensor.numel() == 0:
        return False
    low, high = tensor.amin().item(), tensor.amax().item()
    return math.isfinite(low) and math.isfinite(high) and (low != 0 or high != 0)


def agrees(output: object, reference: Tensor) -> bool:
    """Compare as a whole and row by row: one wrong row among thousands hardly moves the whole."""
    if not isinstance(output, Tensor) or output.shape != reference.shape:
        return False
    if output.dtype != reference.dtype or output.device != reference.device:
        return False
    longest = max(range(reference.ndim - 1), key=reference.size)
    rows = max(1, BLOCK_ELEMENTS * reference.size(longest) // reference.numel())
    errors, sizes = [], []
    blocks = zip(*(torch.split(t, rows, longest) for t in (output, reference)), strict=True)
    for block, expected in blocks:
        wide = expected.float()
        errors.append(torch.linalg.vector_norm(block - wide, dim=-1).flatten())
        sizes.append(torch.linalg.vector_norm(wide, dim=-1).flatten())
    error, size = torch.cat(errors), torch.cat(sizes)
    tolerance = _TOLERANCE.get(reference.dtype, 2e-3)
    whole = error.norm() <= tolerance * size.norm()
    each = error <= _ROW_SLACK * tolerance * size.clamp(min=size.mean())
    return bool(whole & each.all())  # NaN fails both comparisons.
