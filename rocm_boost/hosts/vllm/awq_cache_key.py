"""Keeps a graph that vLLM compiled for one layout of AWQ weights from ever meeting the other.

vLLM loads a cached graph with its guards off, and finds it by a hash of its configuration and of
the variables that it knows. Neither says how a layer was converted. So the first conversion adds a
variable to vLLM's table. It is never taken out, because the converted weights stay too.
"""

from __future__ import annotations

import hashlib
import uuid
from types import ModuleType

from rocm_boost.patching.swaps import Moved

FACTOR = "ROCM_BOOST_AWQ_LAYOUTS"


class _Layouts:
    """The variable's getter: a digest of each layer's layout, from the first conversion on."""

    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        self.is_complete = True

    def __call__(self) -> str:
        # Once the site is removed, the digest misses layers. Each compilation then gets a new key.
        return self.digest.hexdigest() if self.is_complete else uuid.uuid4().hex


class CacheKey:
    """A `Change`, so that it learns when the site stops seeing layers."""

    def __init__(self, envs: ModuleType) -> None:
        self._envs, self._table = envs, envs.environment_variables

    def note_converted(self, layer: str) -> None:
        """Raises if this release would leave it out of the key."""
        if FACTOR not in self._table:
            self._table[FACTOR] = _Layouts()
            if FACTOR not in self._envs.compile_factors():
                del self._table[FACTOR]
                raise Moved("vLLM's compile cache no longer goes by its table of variables")
        self._note(f"converted {layer}")

    def note_stock(self, layer: str) -> None:
        self._note(f"stock {layer}")

    def _note(self, line: str) -> None:
        if layouts := self._table.get(FACTOR):
            layouts.digest.update(f"{line}\n".encode())

    def apply(self) -> None:
        pass

    def undo(self) -> bool:
        if layouts := self._table.get(FACTOR):
            layouts.is_complete = False
        return True
