"""What `bench` finds out. The field names are the keys of `bench --json`, and so are public."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

OK, WRONG, FAILED = "ok", "wrong", "failed"
UPSTREAM, DECLINED, SKIPPED = "upstream", "declined", "skipped"


@dataclass
class Side:
    """The stock run or the boosted one. None is "not measured"."""

    ms: float | None = None
    spread: float | None = None
    peak_mib: float | None = None
    error: float | None = None


@dataclass
class Row:
    patch: str
    example: str | None = None
    dtype: str | None = None
    shape: Mapping[str, Any] | None = None
    default: str | None = None
    outcome: str = SKIPPED
    reason: str | None = None
    ratio: float | None = None
    difference: float | None = None
    stock: Side = field(default_factory=Side)
    boosted: Side = field(default_factory=Side)
    sdpa_ms: dict[str, float] = field(default_factory=dict)
