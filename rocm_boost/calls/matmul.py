"""What the specs of matrix products share."""

from __future__ import annotations

from dataclasses import dataclass

from rocm_boost.dispatch.call import Spec
from rocm_boost.tuning import sizes


@dataclass(frozen=True)
class MatmulSpec(Spec):
    """An [M, K] input times an [N, K] weight."""

    dtype: str
    m: int
    n: int
    k: int

    @property
    def shape(self) -> str:
        return f"{self.dtype}, N {self.n}, K {self.k}"

    @property
    def size(self) -> str | None:
        if 2 * self.m * self.n * self.k < sizes.MIN_FLOPS or self.m < sizes.MIN_MATRIX_ROWS:
            return None
        return sizes.of_rows(self.m)

    @property
    def example(self) -> str:
        return f"M {self.m}"
