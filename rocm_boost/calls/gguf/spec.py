"""What a patch may know of a GGUF tensor's dequantisation."""

from __future__ import annotations

from dataclasses import dataclass

from rocm_boost.calls.elementwise import ElementwiseSpec

_MIN_VALUES = 2**16
"""The smallest weight that gets a trial. It is low, since at any size the stock call makes many
launches, and for most types waits for the GPU."""


@dataclass(frozen=True)
class GgufSpec(ElementwiseSpec):
    quant_type: str

    @property
    def shape(self) -> str:
        return f"{self.quant_type} to {self.dtype}"

    @property
    def size(self) -> str | None:
        return super().size if self.values >= _MIN_VALUES else None
