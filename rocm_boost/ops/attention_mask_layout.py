"""How an attention mask lies over `[batch, heads, queries, keys]`. It reads no entry."""

from __future__ import annotations

import math

from torch import Tensor

ALIGNMENT = 8
"""Rows that start at multiples of so many entries are loaded as vectors."""


def broadcast_strides(mask: Tensor) -> tuple[int, ...]:
    """All four, with 0 along each dimension that shares its entries."""
    own = [0 if n == 1 else stride for n, stride in zip(mask.shape, mask.stride(), strict=True)]
    return (0,) * (4 - mask.ndim) + tuple(own)


def is_aligned(mask: Tensor) -> bool:
    *outer, key = broadcast_strides(mask)
    return key == 1 and math.gcd(ALIGNMENT, *outer) == ALIGNMENT


def part_of(mask: Tensor, *parts: slice) -> Tensor:
    """The mask for these slices of the batch, the heads and the queries."""
    own = (*parts, slice(None))[4 - mask.ndim :]
    return mask[tuple(slice(None) if n == 1 else p for n, p in zip(mask.shape, own, strict=True))]
