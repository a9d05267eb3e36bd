"""The rest of the package's view of the finder in `_hook`, which imports it and not the reverse."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Protocol, cast


class Finder(Protocol):
    active: bool
    ran_at_startup: bool
    failure: str | None
    watches: Callable[[str], bool] | None

    def can_help(self) -> bool: ...

    def is_ready(self, name: str) -> bool: ...

    def refresh(self) -> None: ...


def finder() -> Finder | None:
    """None where `rocm_boost.pth` has not run, and `activate()` has not been called."""
    found = (each for each in sys.meta_path if hasattr(type(each), "is_rocm_boost_finder"))
    return cast("Finder | None", next(found, None))
