"""The choice of how an AWQ layer will run. A host makes it once, before it loads the weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from rocm_boost.calls import words
from rocm_boost.dispatch.call import Call, Spec

SEEDED_SIDE = 4096
"""N and K of the one layer that a trial times. Its verdict holds for every layer of every model."""
DECODE_ROWS = (1, 16)
"""The steps that it times: one sequence, and a batch large enough to get another kernel."""


@dataclass(frozen=True)
class AwqSpec(Spec):
    dtype: str
    group_size: int
    always_dequantises: bool
    """The stock method would dequantise the whole layer even for one row."""

    @property
    def shape(self) -> str:
        compiled = self.always_dequantises and "compiled"
        return words.listed(self.dtype, f"groups of {self.group_size}", compiled)

    @property
    def size(self) -> str | None:
        return "decode"

    @property
    def example(self) -> str:
        return f"N and K {SEEDED_SIDE}, M {' and '.join(map(str, DECODE_ROWS))}"

    @property
    def sizes(self) -> dict[str, int]:
        return {}

    @property
    def nbytes(self) -> int:
        return 8 * SEEDED_SIDE**2  # The weights in float64.


class AwqCall(Call):
    """A host's own call returns the layer's method. A seeded one returns the layer's output."""

    def converted(self) -> Any:
        """Like `stock`, with the weights in the layout of the host's RDNA kernel."""
        raise NotImplementedError
