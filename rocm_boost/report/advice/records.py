"""What a check is given, and what it gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rocm_boost.report.machine import Machine

WARNING = "warning"
TIP = "tip"
"""Nothing is known to be wrong, but the user may be able to do better."""


class Findings(NamedTuple):
    hook: str
    machine: Machine
    patches: Sequence[Mapping[str, Any]]
    measured: Mapping[str, Any]


class Advice(NamedTuple):
    id: str
    cause: str
    remedy: str
    level: str = WARNING
