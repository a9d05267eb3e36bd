"""What a patch may know of a product with the experts' weights."""

from __future__ import annotations

from dataclasses import dataclass

from rocm_boost.calls import words
from rocm_boost.dispatch.call import Spec
from rocm_boost.tuning import sizes

UNQUANTISED, INT4, FP8 = "unquantised", "int4", "fp8"
_BITS = {UNQUANTISED: 16, INT4: 4, FP8: 8}

_SHORT = 32
_TOKENS = (8, _SHORT, 512)
"""Few classes, since a server meets all of these as it starts, once for each of two products."""


@dataclass(frozen=True)
class ExpertsSpec(Spec):
    """Each token's row of K, times the [N, K] weights of `top_k` of the experts."""

    dtype: str
    """Of the output."""
    weights: str
    experts: int
    top_k: int
    n: int
    k: int
    tokens: int
    group_size: int = 0
    """How many weights along K share a scale. 0 if a whole row does, or there is none."""
    zero_points: bool = False
    from_table: bool = False
    """The host takes this layer's tiles from a file for the card."""

    @property
    def shape(self) -> str:
        return words.listed(
            self.dtype,
            f"{self.top_k} of {self.experts} {self.weights} experts, N {self.n}, K {self.k}",
            self.group_size and f"groups of {self.group_size}",
            self.zero_points and "zero points",
            self.from_table and "against a config file",
        )

    @property
    def size(self) -> str | None:
        expert_bytes = self.n * self.k * _BITS[self.weights] // 8
        repays = sizes.repays_a_trial(
            flops=2 * self.rows * self.n * self.k,
            decode_bytes=min(self.rows, self.experts) * expert_bytes,
            replayed=self.replayed,
        )
        return f"{sizes.bucket(self.tokens, _TOKENS)} tokens" if repays else None

    @property
    def is_short(self) -> bool:
        """Whether it has so few tokens that reading the weights sets its pace."""
        return self.tokens <= _SHORT

    @property
    def rows(self) -> int:
        return self.tokens * self.top_k

    @property
    def sizes(self) -> dict[str, int]:
        return {"tokens": self.tokens}

    @property
    def nbytes(self) -> int:
        """Without the weights, which a trial does not copy."""
        return 2 * self.rows * (self.n + self.k)

    @property
    def example(self) -> str:
        return f"{self.tokens} tokens"
