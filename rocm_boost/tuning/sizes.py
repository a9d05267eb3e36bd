"""Coarse size classes: few enough that a server soon stops running trials."""

from __future__ import annotations

MIN_FLOPS = 2e9
"""About 0.1 ms on a Radeon. Below that, launch overhead hides any gain."""

MAX_DECODE_TOKENS = 64
"""Queries this short are decode steps, speculative ones included."""

_ONE_SEQUENCE = (1024, 2048, 4096, 8192, 16384)
_SEVERAL_SEQUENCES = (256, 1024, 4096)
_MATRIX_ROWS = (512, 4096)
MIN_MATRIX_ROWS = 128
"""Fewer rows are a decode step, which memory bandwidth bounds whatever the tile."""


def _bucket(value: int, edges: tuple[int, ...]) -> str:
    return next((f"up to {edge}" for edge in edges if value <= edge), f"over {edges[-1]}")


def of_sequences(count: int, longest: int) -> str:
    if count == 1:
        return f"{_bucket(longest, _ONE_SEQUENCE)} tokens"
    return f"batch of {_bucket(longest, _SEVERAL_SEQUENCES)} tokens"


def of_rows(rows: int) -> str:
    return f"M {_bucket(rows, _MATRIX_ROWS)}"
