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
        if self.m < sizes.MIN_MATRIX_ROWS:
            repays = sizes.repays_a_trial(decode_bytes=self.weight_bytes, replayed=self.replayed)
        else:
            repays = sizes.repays_a_trial(
                flops=2 * self.m * self.n * self.k, replayed=self.replayed
            )
        return sizes.of_rows(self.m) if repays else None

    @property
    def sizes(self) -> dict[str, int]:
        return {"m": self.m}

    @property
    def weight_bytes(self) -> int:
        return 2 * self.n * self.k

    @property
    def nbytes(self) -> int:
        return self.weight_bytes + 2 * self.m * (self.k + self.n)

    @property
    def example(self) -> str:
        return f"M {self.m}"
