"""Coarse size classes: few enough that a server soon stops running trials."""

from __future__ import annotations

MIN_FLOPS = 2e9
MIN_BYTES = 32 * 2**20
"""Each takes a Radeon about 0.1 ms. Below that, launch overhead hides any gain."""
_REPLAY_DISCOUNT = 16
"""A graph has no launch overhead, so a much smaller call repays a trial."""

MAX_DECODE_TOKENS = 64
"""Queries this short are decode steps, speculative ones included."""
MIN_MATRIX_ROWS = 128
"""Fewer rows are a decode step too. Such calls are bound by the bytes that they read."""

_ONE_SEQUENCE = (1024, 2048, 4096, 8192, 16384)
_SEVERAL_SEQUENCES = (256, 1024, 4096)
_MATRIX_ROWS = (8, 32, 64, MIN_MATRIX_ROWS - 1, 512, 4096)
_DECODE_SEQUENCES = (1, 8, 64)
_DECODE_KEYS = (1024, 4096, 16384)


def repays_a_trial(*, flops: int = 0, decode_bytes: int = 0, replayed: bool) -> bool:
    weight = _REPLAY_DISCOUNT if replayed else 1
    return flops * weight >= MIN_FLOPS or decode_bytes * weight >= MIN_BYTES


def bucket(value: int, edges: tuple[int, ...]) -> str:
    return next((f"up to {edge}" for edge in edges if value <= edge), f"over {edges[-1]}")


def of_sequences(count: int, longest: int) -> str:
    if count == 1:
        return f"{bucket(longest, _ONE_SEQUENCE)} tokens"
    return f"batch of {bucket(longest, _SEVERAL_SEQUENCES)} tokens"


def of_decode(sequences: int | None, queries: int, keys: int | None = None) -> str:
    """A size that is None stays out of the class."""
    step = "decode" if queries == 1 else "speculative decode"
    context = "" if keys is None else f", {bucket(keys, _DECODE_KEYS)} keys"
    batch = "" if sequences is None else f" of {bucket(sequences, _DECODE_SEQUENCES)}"
    return f"{step}{batch}{context}"


def of_rows(rows: int) -> str:
    return f"M {bucket(rows, _MATRIX_ROWS)}"
