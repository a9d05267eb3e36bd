"""Launch shapes for our kernels: a few candidates per GPU family, the most promising first.

The AMD rows are ordered by compile counts (`benchmarks/kernel_assembly.py`), not by timings. Others
timed the tiles in `_AITER`, but with another kernel.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

KERNEL_VERSION: int = 1
"""Raise it when a kernel changes enough to outdate the timings that users have stored."""

MAX_DECODE_QUERIES = 8
"""Paged attention takes a batch of sequences with so few queries as a decode step."""
MAX_SCRATCH_BYTES = 8 * 2**20
"""The most that paged attention holds its splits' sums in."""


class AttentionTile(NamedTuple):
    block_m: int
    """Queries per program."""
    block_n: int
    """Keys per step."""
    warps: int
    stages: int
    waves_per_eu: int = 0
    """Warps to fit on one SIMD unit, which caps their registers; 0 leaves it to the compiler."""


class DecodeTile(NamedTuple):
    """A decode program takes 16 rows, the fewest that a matrix instruction does."""

    block_n: int
    warps: int
    stages: int
    programs: int
    """How many to run on each compute unit. Keys are split until there are so many."""
    waves_per_eu: int = 0


class GemmTile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    group_m: int
    """Blocks of rows that take their turns at a block of weights while it is in the cache."""
    warps: int
    stages: int


# Attention rows go by the widest cover of the head dim that they serve.
_Rows = dict[int, list[tuple[int, ...]]]

# RDNA 3 holds each matrix operand twice, so its tiles are narrower than RDNA 4's.
# Those with `waves_per_eu` would spill without it, under a causal mask or a mask of keys.
_RDNA_3: _Rows = {
    32: [(128, 32, 4, 1), (64, 32, 4, 1), (128, 64, 8, 1)],
    64: [(128, 16, 4, 1), (64, 64, 4, 1)],
    80: [(64, 32, 4, 1), (128, 16, 4, 1, 4), (128, 32, 8, 1)],
    96: [(64, 32, 4, 1), (64, 16, 4, 1)],
    128: [(128, 16, 8, 1), (64, 16, 4, 1)],
    256: [(64, 16, 4, 1), (128, 16, 8, 1), (64, 32, 4, 1)],
}
# float16 rescales its sums at each step, so narrow steps cost more. Wider ones do not spill.
_RDNA_3_FP16: _Rows = _RDNA_3 | {
    64: [(128, 32, 4, 1), (64, 64, 4, 1), (128, 16, 4, 1)],
    80: [(64, 32, 4, 1), (128, 32, 8, 1), (128, 16, 4, 1, 4)],
    96: [(64, 32, 4, 1, 4), (128, 32, 8, 1), (64, 16, 4, 1)],
    128: [(128, 32, 8, 1), (128, 16, 8, 1), (64, 16, 4, 1)],
}
_RDNA_4: _Rows = {
    96: [(128, 32, 4, 1), (128, 64, 8, 1), (64, 32, 4, 1)],
    128: [(128, 32, 8, 1), (128, 64, 8, 1), (64, 32, 4, 1)],
    256: [(128, 16, 8, 1), (64, 16, 4, 1)],
}
# Beside a tile of the mask, RDNA 3 has registers for 32 keys only up to head dim 64.
_RDNA_3_ROW_MASK: _Rows = {
    64: [(128, 32, 8, 1), (64, 32, 4, 1)],
    96: [(64, 16, 4, 1), (128, 16, 8, 1)],
    128: [(128, 16, 8, 1), (64, 16, 4, 1)],
    256: _RDNA_3[256],
}
_RDNA_4_ROW_MASK: _Rows = {128: [(128, 32, 8, 1), (64, 32, 4, 1)], 256: [(128, 16, 8, 1)]}
_INSTINCT: _Rows = {
    128: [(128, 64, 4, 1), (128, 32, 4, 2), (64, 64, 4, 1)],
    256: [(64, 32, 4, 1), (128, 32, 8, 1)],
}
# The one row that was timed, on an H100.
_NVIDIA: _Rows = {
    64: [(64, 64, 4, 3, 4), (64, 32, 4, 3)],
    80: [(128, 64, 8, 3, 4), (64, 64, 4, 3)],
    128: [(64, 64, 4, 3), (64, 32, 4, 3)],
    256: [(128, 32, 8, 2), (64, 32, 4, 2)],
}
_NVIDIA_RAGGED: _Rows = _NVIDIA | {
    80: [(64, 64, 4, 3, 3), (128, 64, 8, 3, 4)],
    128: [(64, 32, 4, 3, 3), (64, 64, 4, 3)],
}
_NVIDIA_CAUSAL: _Rows = _NVIDIA | dict.fromkeys((64, 80), _NVIDIA[128])
_NVIDIA_ROW_MASK: _Rows = {128: [(128, 64, 8, 3), (64, 64, 4, 2)], 256: _NVIDIA[256]}
_ANY_GPU: _Rows = {128: [(64, 32, 4, 1), (32, 16, 2, 1)], 256: [(32, 16, 4, 1)]}

_ATTENTION = {
    "RDNA 3": _RDNA_3,
    "RDNA 3.5": _RDNA_3,
    "RDNA 4m": _RDNA_4,
    "RDNA 4": _RDNA_4,
    "CDNA": _INSTINCT,
    "gfx1250": _INSTINCT,
    "NVIDIA": _NVIDIA,
}
_ROW_MASK = {
    "RDNA 3": _RDNA_3_ROW_MASK,
    "RDNA 3.5": _RDNA_3_ROW_MASK,
    "RDNA 4m": _RDNA_4_ROW_MASK,
    "RDNA 4": _RDNA_4_ROW_MASK,
    "NVIDIA": _NVIDIA_ROW_MASK,
}
# Timed with aiter's Triton attention on gfx1100, gfx1151 and gfx1201 (ROCm/aiter#2397, #4188).
# Each has the widest cover of the head dim at which our kernel's loops do not spill with it.
_AITER: dict[str, dict[tuple[int, ...], int]] = {
    "RDNA 3": {(128, 64, 8, 1, 6): 64},
    "RDNA 3.5": {(128, 64, 8, 1, 2): 64, (64, 32, 4, 2, 1): 64},
    "RDNA 4": {(128, 32, 8, 1, 6): 128},
}
_FEW_REGISTERS = frozenset({"gfx1102", "gfx1103"})
"""Six waves leave each 160 registers on these cards, and 240 on gfx1100."""

# Paged attention. A server's start waits for every candidate to compile, so there are few.
# RDNA keeps to one stage: vLLM's source reports bad output from more on gfx12.
_PREFILL_RDNA_3: _Rows = {
    64: [(128, 32, 8, 1), (64, 32, 4, 1)],
    # Without `waves_per_eu`, the next two rows spill in their loops on some cards.
    128: [(128, 16, 8, 1, 4), (64, 16, 4, 1, 4)],
    256: [(64, 16, 4, 1, 4)],
    512: [(32, 16, 8, 1)],
}
_PREFILL_RDNA_4: _Rows = {
    64: [(128, 32, 4, 1), (128, 64, 8, 1)],
    128: [(128, 32, 8, 1), (64, 32, 4, 1)],
    256: [(128, 16, 8, 1)],
    512: [(32, 16, 8, 1)],
}
_PREFILL_NVIDIA: _Rows = {
    64: [(128, 64, 4, 3), (64, 64, 4, 5)],
    128: [(128, 64, 8, 5), (128, 64, 8, 3, 4)],
    256: [(64, 32, 4, 2)],
    512: [(32, 32, 8, 1)],
}
_PREFILL_ANY: _Rows = {128: [(64, 32, 4, 1)], 256: [(32, 16, 4, 1)], 512: [(16, 16, 4, 1)]}
# Each warp repeats all the scores, so the fewest warps whose registers hold the sums go first. Next
# is the shape that vLLM ships for its own kernel. All put 16 warps on a compute unit.
_DECODE_RDNA_3: _Rows = {
    64: [(16, 1, 1, 16), (16, 4, 1, 4)],
    128: [(16, 2, 1, 8), (16, 4, 1, 4)],
    512: [(16, 4, 1, 4)],
}
_DECODE_RDNA_4: _Rows = {
    128: [(16, 1, 1, 16), (16, 2, 1, 8)],
    256: [(16, 2, 1, 8)],
    512: [(16, 4, 1, 4)],
}
_DECODE_NVIDIA: _Rows = {
    128: [(16, 1, 5, 8), (64, 4, 3, 4)],
    256: [(32, 4, 3, 2)],
    512: [(32, 4, 1, 2)],
}
_DECODE_ANY: _Rows = {128: [(32, 4, 1, 4)], 512: [(16, 4, 1, 4)]}
_PAGED = {
    "RDNA 3": (_PREFILL_RDNA_3, _DECODE_RDNA_3),
    "RDNA 3.5": (_PREFILL_RDNA_3, _DECODE_RDNA_3),
    "RDNA 4m": (_PREFILL_RDNA_4, _DECODE_RDNA_4),
    "RDNA 4": (_PREFILL_RDNA_4, _DECODE_RDNA_4),
    "NVIDIA": (_PREFILL_NVIDIA, _DECODE_NVIDIA),
}

_RDNA_GEMM = [(128, 128, 32, 8, 4, 2), (128, 256, 32, 8, 8, 2), (128, 128, 64, 8, 8, 1)]
_SMALL_GEMM = (64, 64, 32, 8, 4, 2)  # Ends every row, for products too small to fill the GPU.
_GEMM = {
    "RDNA 3": _RDNA_GEMM,
    "RDNA 3.5": _RDNA_GEMM,
    "RDNA 4m": _RDNA_GEMM,
    "RDNA 4": _RDNA_GEMM,
    "CDNA": [(256, 128, 64, 4, 8, 2), (256, 256, 32, 4, 8, 2), (128, 128, 64, 8, 4, 2)],
    "gfx1250": [(256, 256, 64, 4, 8, 2), (256, 128, 64, 4, 8, 2), (128, 128, 64, 8, 4, 2)],
    "NVIDIA": [(128, 256, 64, 8, 8, 3), (128, 256, 64, 16, 8, 4), (128, 128, 32, 8, 4, 3)],
}


def split_head_dim(head_dim: int) -> tuple[int, int]:
    """The narrowest cover by one or two powers of two: 72 gives (64, 16), 112 gives (128, 0)."""
    padded = 1 << (head_dim - 1).bit_length()
    main = padded // 2
    tail = max(16, 1 << (head_dim - main - 1).bit_length())
    return (main, tail) if main + tail < padded else (padded, 0)


def _row(rows: _Rows, head_dim: int) -> list[tuple[int, ...]]:
    cover = sum(split_head_dim(head_dim))
    return rows[min((width for width in rows if width >= cover), default=max(rows))]


@cache
def attention_tiles(
    target: str,
    head_dim: int,
    *,
    causal: bool = False,
    ragged: bool = False,
    fp16: bool = False,
    row_mask: bool = False,
    arch: str | None = None,
) -> tuple[AttentionTile, ...]:
    """Candidates for a GPU family. `arch` leaves out those that do not suit one of its cards.

    `ragged` means a packed batch of several sequences, and `row_mask` a mask that every tile reads.
    """
    rows = _ATTENTION.get(target, _ANY_GPU)
    if row_mask:
        rows = _ROW_MASK.get(target, rows)
    elif fp16 and rows is _RDNA_3:
        rows = _RDNA_3_FP16
    elif target == "NVIDIA" and (causal or ragged):
        rows = _NVIDIA_CAUSAL if causal else _NVIDIA_RAGGED
    tiles = [AttentionTile(*tile) for tile in _row(rows, head_dim)]
    if not row_mask and arch not in _FEW_REGISTERS:
        cover = sum(split_head_dim(head_dim))
        timed = _AITER.get(target, {}).items()
        tiles[1:1] = [AttentionTile(*tile) for tile, widest in timed if cover <= widest]
    return tuple(tiles)


@cache
def prefill_tiles(target: str, head_dim: int) -> tuple[AttentionTile, ...]:
    """For paged attention, whose `block_m` counts tokens times the query heads of a key head."""
    rows, _ = _PAGED.get(target, (_PREFILL_ANY, _DECODE_ANY))
    return tuple(AttentionTile(*tile) for tile in _row(rows, head_dim))


@cache
def decode_tiles(target: str, head_dim: int) -> tuple[DecodeTile, ...]:
    _, rows = _PAGED.get(target, (_PREFILL_ANY, _DECODE_ANY))
    return tuple(DecodeTile(*tile) for tile in _row(rows, head_dim))


def scoring_strip(target: str, head_dim: int, rows: int) -> int:
    """The columns that paged attention scores at a time, or 0 where registers hold the queries."""
    # RDNA 3 holds the queries twice. Wide ones leave room for the sums of a decode block only.
    is_tight = target in ("RDNA 3", "RDNA 3.5") and rows > 16
    return 64 if head_dim > (128 if is_tight else 256) else 0


@cache
def gemm_tiles(target: str) -> tuple[GemmTile, ...]:
    return tuple(GemmTile(*tile) for tile in (*_GEMM.get(target, ()), _SMALL_GEMM))
