"""Launch shapes for our kernels: a few candidates per GPU family, the most promising first.

The AMD rows are ordered by compile counts (`benchmarks/kernel_assembly.py`), not by timings.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

KERNEL_VERSION: int = 1
"""Raise it when a kernel changes enough to outdate the timings that users have stored."""


class AttentionTile(NamedTuple):
    block_m: int
    """Queries per program."""
    block_n: int
    """Keys per step."""
    warps: int
    stages: int
    waves_per_eu: int = 0
    """AMD's occupancy hint; 0 leaves it to the compiler."""


class GemmTile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    group_m: int
    """Blocks of rows that take their turns at a block of weights while it is in the cache."""
    warps: int
    stages: int


@cache
def attention_tiles(
    target: str, head_dim: int, *, causal: bool = False, ragged: bool = False
) -> tuple[AttentionTile, ...]:
    return (AttentionTile(64, 32, 4, 1),)


def gemm_tiles(target: str) -> tuple[GemmTile, ...]:
    return (GemmTile(64, 64, 32, 8, 4, 2),)
