"""What a patch may know of a linear layer's call."""

from __future__ import annotations

from dataclasses import dataclass

from rocm_boost.calls import words
from rocm_boost.calls.matmul import MatmulSpec


@dataclass(frozen=True)
class LinearSpec(MatmulSpec):
    bias: bool = False
    no_aiter: str | None = None
    """The host's setting that forbids aiter, if the user has made one."""

    @property
    def shape(self) -> str:
        return words.listed(super().shape, self.bias and "bias")
