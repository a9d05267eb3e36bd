"""Rotary embedding in one pass: each pair of a head's values is turned by its token's angle."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from rocm_boost.ops.launch import Launch, LaunchCache
from rocm_boost.ops.rope_kernel import rope_kernel

_TILE_PAIRS, _HEADS, _WARPS = 512, 4, 4
_VECTOR = 8

_launches = LaunchCache()


def rotate(
    x: Tensor, cos: Tensor, sin: Tensor | None, token_dim: int, halves: bool = False
) -> Tensor:
    """`x` is [batch, tokens, heads, dim], or with `token_dim` 2 [batch, heads, tokens, dim].

    The tables are [tokens, dim], perhaps after a batch dimension. Without `sin`, `cos` is complex
    and half as wide. A pair is two neighbours, or with `halves` one value from each half of a head.
    Every last stride is 1, and nothing is empty.
    """
    out = torch.empty_like(x)
    tensors = (x, out, cos.view(torch.float32) if sin is None else cos, sin)
    if not _launches.repeat((token_dim, halves), tensors):
        _launches.run([_plan(*tensors, token_dim, halves)], (token_dim, halves), tensors)
    return out


def _plan(
    x: Tensor, out: Tensor, cos: Tensor, sin: Tensor | None, token_dim: int, halves: bool
) -> Launch:
    order = (0, token_dim, 3 - token_dim)
    (batch, tokens, heads), dim = (x.size(each) for each in order), x.size(3)
    strides = [_stride(tensor, each) for tensor in (x, out) for each in order]
    strides += [_stride(table, each) for table in (cos, sin) for each in (-3, -2)]
    # In units of their common alignment, strides allow vector loads and select no other variant.
    alignment = math.gcd(_VECTOR, *strides)
    pairs = 1 << (dim // 2 - 1).bit_length()
    block = max(1, _TILE_PAIRS // pairs)
    sizes = (tokens, heads, *(stride // alignment for stride in strides))
    args = (x, out, cos, sin, *sizes, alignment, dim, pairs, halves, block, _HEADS)
    programs = batch * -(-tokens // block) * -(-heads // _HEADS)
    # Unfused, products are rounded as torch's separate operations round them.
    return Launch(rope_kernel, programs, args, {"num_warps": _WARPS, "enable_fp_fusion": False})


def _stride(tensor: Tensor | None, dim: int) -> int:
    """0 along a dimension that is broadcast."""
    if tensor is None or dim < -tensor.ndim or tensor.size(dim) == 1:
        return 0
    return tensor.stride(dim)
