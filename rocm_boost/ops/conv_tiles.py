"""Launch shapes for the convolution kernel, the most promising first.

The NVIDIA rows were timed on an H200. The AMD rows go by compile counts
(`benchmarks/conv_assembly.py`), and by the 128 positions and one stage that aiter timed on gfx1201.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

HALF, SPLIT, FULL = "16-bit", "three bfloat16 products", "float32"
"""The kinds of product."""


class ConvTile(NamedTuple):
    block_m: int
    """Output positions per program."""
    block_n: int
    """Output channels per program."""
    block_k: int
    """Input channels per step."""
    warps: int
    stages: int


# Rows go by the product, and then by the most output channels that they serve. A folded kernel has
# three sums for each channel.
_Rows = dict[str, dict[int, list[tuple[int, ...]]]]
_MANY = 2**31
_WITHOUT_MATRIX_UNITS: dict[int, list[tuple[int, ...]]] = {_MANY: [(64, 16, 16, 4, 1)]}

# 64 channels take fewer instructions in most forms, but waste a quarter of them on 96 channels.
_RDNA: _Rows = {
    HALF: {
        16: [(128, 16, 32, 4, 1)],
        32: [(128, 32, 32, 4, 1)],
        _MANY: [(128, 32, 32, 4, 1), (128, 64, 32, 8, 1)],
    },
    SPLIT: {
        16: [(128, 16, 32, 4, 1)],
        32: [(128, 32, 16, 4, 1)],
        _MANY: [(128, 32, 16, 4, 1), (128, 64, 16, 8, 1)],
    },
    FULL: _WITHOUT_MATRIX_UNITS,
}
_NVIDIA: _Rows = {
    HALF: {32: [(128, 32, 32, 4, 3)], _MANY: [(128, 64, 32, 4, 4), (256, 32, 32, 4, 3)]},
    SPLIT: {32: [(128, 32, 32, 4, 3)], _MANY: [(128, 32, 32, 4, 3), (128, 128, 32, 8, 3)]},
    FULL: _WITHOUT_MATRIX_UNITS,
}


def product(dtype: str, allows_tf32: bool) -> str:
    return HALF if dtype != "float32" else SPLIT if allows_tf32 else FULL


@cache
def conv_tiles(target: str, product: str, out_channels: int, folded: bool) -> tuple[ConvTile, ...]:
    """Candidates for a GPU family. Those for RDNA are small enough for any other."""
    rows = (_NVIDIA if target == "NVIDIA" else _RDNA)[product]
    tiles = [ConvTile(*tile) for tile in rows[min(most for most in rows if most >= out_channels)]]
    if folded or out_channels <= tiles[0].block_n:
        return tuple(tiles)
    return (tiles[0]._replace(block_n=2 * tiles[0].block_n),)
