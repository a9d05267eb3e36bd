"""What a patch may know of a dense GEMM in FP8, whose operands have a scale for each block."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from rocm_boost.calls import words
from rocm_boost.calls.experts.spec import FP8
from rocm_boost.calls.matmul import MatmulSpec
from rocm_boost.tuning import sizes

_SHORT = 32
_ROWS = (_SHORT, 512)
"""Few classes, since a server meets all of these as it starts, once for each shape of layer."""


@dataclass(frozen=True)
class BlockFp8Spec(MatmulSpec):
    """`dtype` is the output's."""

    group_size: int
    """How many values along K share a scale."""
    from_table: bool = False
    """The host takes this layer's tiles from a file for the card."""

    weights: ClassVar[str] = FP8

    @property
    def is_short(self) -> bool:
        """Whether it has so few rows that reading the weights sets its pace."""
        return self.m <= _SHORT

    @property
    def shape(self) -> str:
        groups = f"groups of {self.group_size}"
        return words.listed(super().shape, groups, self.from_table and "against a config file")

    @property
    def size(self) -> str | None:
        return super().size and f"M {sizes.bucket(self.m, _ROWS)}"

    @property
    def weight_bytes(self) -> int:
        return self.n * self.k

    @property
    def nbytes(self) -> int:
        """Without the weights, which a trial does not copy."""
        return self.m * (self.k + 2 * self.n)
