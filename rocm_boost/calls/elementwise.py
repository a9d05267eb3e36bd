"""The base of the specs of elementwise calls, whose time follows their count of values."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from rocm_boost.dispatch.call import Spec
from rocm_boost.tuning import sizes

_EDGES = (2**22,)
"""Up to here, the stock call's launches take longer than its kernels."""
_FULL = 2**25
"""So many values fill any GPU and overflow its caches. A trial makes up no larger call."""
_STOCK_BYTES = 16
"""For each value, with the temporaries of a call that is written out in torch."""


@dataclass(frozen=True)
class ElementwiseSpec(Spec):
    dtype: str
    """The output's."""
    values: int

    @property
    def size(self) -> str | None:
        return f"{sizes.bucket(self.values, _EDGES)} values"

    @property
    def sizes(self) -> dict[str, int]:
        return {"values": min(self.values, _FULL)}

    @property
    def work(self) -> int:
        return self.values

    @property
    def nbytes(self) -> int:
        return _STOCK_BYTES * self.values

    @property
    def example(self) -> str:
        return f"{self.values:,} values"

    def resized(self, name: str, value: int) -> ElementwiseSpec:
        return dataclasses.replace(self, values=min(value, _FULL))
