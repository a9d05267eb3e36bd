"""What a patch may know of a rotary embedding's call."""

from __future__ import annotations

from dataclasses import dataclass

from rocm_boost.calls.elementwise import ElementwiseSpec
from rocm_boost.tuning import sizes


@dataclass(frozen=True)
class RopeSpec(ElementwiseSpec):
    head_dim: int
    form: str
    """How values are paired, and what kind of table holds the angles."""

    @property
    def shape(self) -> str:
        return f"{self.dtype}, heads of {self.head_dim}, {self.form}"

    @property
    def size(self) -> str | None:
        # The stock call writes each temporary, and reads it again.
        repays = sizes.repays_a_trial(decode_bytes=2 * self.nbytes, replayed=self.replayed)
        return super().size if repays else None
