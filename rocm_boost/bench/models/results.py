"""What `bench --models` finds out. The field names are keys of its JSON, and so are public."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rocm_boost.bench import rows
from rocm_boost.bench.models.catalog import Model

INCOMPLETE = "incomplete"
STOCK, BOOSTED = "stock", "boosted"


@dataclass
class Side:
    """None is "not measured"."""

    ms: float | None = None
    spread: float | None = None
    samples: int = 0
    peak_mib: float | None = None


@dataclass
class Row:
    work: str
    outcome: str = rows.SKIPPED
    reason: str | None = "interrupted"
    ratio: float | None = None
    difference: float | None = None
    stock: Side = field(default_factory=Side)
    boosted: Side = field(default_factory=Side)


@dataclass
class Result:
    model: str
    title: str
    shape: Mapping[str, Any]
    rows: list[Row]
    first_run_seconds: dict[str, float | None]
    trial_seconds: float | None = None
    patches: dict[str, int] | None = None
    variables: list[str] = field(default_factory=list)

    @classmethod
    def pending(cls, model: Model) -> Result:
        """It is filled in as the model runs, so an interrupt keeps what is known by then."""
        found = [Row(title) for job in model.jobs for title in job]
        return cls(model.name, model.title, model.shape, found, dict.fromkeys((STOCK, BOOSTED)))
