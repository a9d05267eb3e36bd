"""What a check is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rocm_boost.report.machine import Machine


class Findings(NamedTuple):
    hook: str
    machine: Machine
    patches: Sequence[Mapping[str, Any]]
    measured: Mapping[str, Any]
