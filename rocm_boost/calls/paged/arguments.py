"""What a host must tell us of its paged attention function."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

Arguments = Mapping[str, Any]
"""Those of one call, by the host's names."""


class Names(NamedTuple):
    """The host's name for each argument that changes with the batch."""

    query: str
    key_cache: str
    value_cache: str
    out: str
    page_table: str
    starts: str
    lengths: str
    max_queries: str
    max_keys: str
    new_keys: str = ""
    new_values: str = ""


class Options(NamedTuple):
    """What a layer fixes."""

    scale: float | None
    window: int | None
    softcap: float | None
    sinks: Tensor | None
    is_interleaved: bool = False
