"""The GGUF types that our kernel reads. Their layouts are ggml's."""

from __future__ import annotations

from typing import NamedTuple

GROUP = 8
"""Values that one thread writes at a time. A tensor must hold a whole number of groups."""


class Format(NamedTuple):
    """A block: a run of bytes that holds some values, and the scales that they share."""

    values: int
    nbytes: int
    scales_at: tuple[int, ...]
    """The offsets of its 16-bit floats. Any other byte may hold anything."""
    dtype: str = "float16"
    """That of its last multiplication, and so of the result unless another is asked for."""

    @property
    def alignment(self) -> int:
        """The bytes in one load. The tensor's address must be a multiple of this."""
        return 2 if self.nbytes % 4 else 4


FORMATS = {
    "Q4_0": Format(32, 18, (0,)),
    "Q4_1": Format(32, 20, (0, 2)),
    "Q5_0": Format(32, 22, (0,)),
    "Q5_1": Format(32, 24, (0, 2)),
    "Q8_0": Format(32, 34, (0,)),
    "Q2_K": Format(256, 84, (80, 82)),
    "Q3_K": Format(256, 110, (108,)),
    "Q4_K": Format(256, 144, (0, 2)),
    "Q5_K": Format(256, 176, (0, 2)),
    "Q6_K": Format(256, 210, (208,)),
    "IQ4_NL": Format(32, 18, (0,), "float32"),
    "IQ4_XS": Format(256, 136, (0,), "float32"),
    "BF16": Format(1, 2, (0,), "float32"),
}
