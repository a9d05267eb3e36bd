"""What one process has done, and its JSON form."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass

from rocm_boost import documents
from rocm_boost.documents import BadDocument, field

FORMAT = 1
MAX_BYTES = 64 * 2**10
_LATEST_TIME = 2**34  # Centuries away, and still a date on every system.

OBSTACLES = (
    "lost",
    "postponed",
    "not_chosen",
    "unsupported",
    "too_small",
    "on_cpu",
    "unrecognised",
    "declined",
)
"""The kinds of reason for which calls got no speed-up. Those that explain the most come first."""


@dataclass(frozen=True)
class PatchUse:
    name: str
    kind: str
    applied: bool
    calls: int
    graph_calls: int
    estimated_calls: int
    saved_seconds: float
    speedup: float | None
    failure: str | None
    reason: str | None


@dataclass(frozen=True)
class Record:
    program: str
    started: float
    updated: float
    ended: bool
    archs: tuple[str, ...]
    simulated: bool
    trial_seconds: float
    disabled: tuple[str, ...]
    patches: tuple[PatchUse, ...]
    obstacles: dict[str, str]
    """One reason of each kind in `OBSTACLES` that it met."""


def dumps(record: Record) -> bytes:
    return json.dumps({"format": FORMAT, **dataclasses.asdict(record)}).encode()


def loads(data: bytes) -> Record:
    """Raises BadDocument."""
    if len(data) > MAX_BYTES:
        raise BadDocument(f"it is larger than {MAX_BYTES // 2**10} KiB")
    entry, _ = documents.parse(data, FORMAT)
    obstacles = field(entry, "obstacles", dict)
    return Record(
        field(entry, "program", str),
        _time(entry, "started"),
        _time(entry, "updated"),
        field(entry, "ended", bool),
        _texts(entry, "archs"),
        field(entry, "simulated", bool),
        field(entry, "trial_seconds", float),
        _texts(entry, "disabled"),
        tuple(map(_patch_use, field(entry, "patches", list))),
        {kind: field(obstacles, kind, str) for kind in OBSTACLES if kind in obstacles},
    )


def _patch_use(entry: object) -> PatchUse:
    return PatchUse(
        field(entry, "name", str),
        field(entry, "kind", str),
        field(entry, "applied", bool),
        field(entry, "calls", int),
        field(entry, "graph_calls", int),
        field(entry, "estimated_calls", int),
        field(entry, "saved_seconds", float, signed=True),
        field(entry, "speedup", float, optional=True),
        field(entry, "failure", str, optional=True),
        field(entry, "reason", str, optional=True),
    )


def _time(entry: object, name: str) -> float:
    seconds: float = field(entry, name, float)
    if seconds > _LATEST_TIME:
        raise BadDocument(f"{name!r} is out of range")
    return seconds


def _texts(entry: object, name: str) -> tuple[str, ...]:
    return tuple(field({name: each}, name, str) for each in field(entry, name, list))
