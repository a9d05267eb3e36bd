"""What has happened in this process: which seams are patched, what ran, and what failed."""

from __future__ import annotations

from dataclasses import dataclass, field

from rocm_boost.hardware.devices import Device
from rocm_boost.patching.records import Verdict
from rocm_boost.tuning import toolchain


@dataclass
class Tally:
    calls: int = 0
    failure: str | None = None
    upstream: str | None = None
    """Set when a launch showed that the host already does what the patch would."""
    warm: set[object] = field(default_factory=set)
    """Calls that have run outside graph capture. It outlives the plans, which are often remade."""


_tallies: dict[tuple[str, str], Tally] = {}
seams: dict[str, Verdict] = {}
"""How patching went, for each seam whose module has been imported."""
variables: dict[str, Verdict] = {}
"""What was decided, for each patch that sets a variable."""
launch_failures: dict[tuple[Device, tuple[bool, bool]], dict[str, str]] = {}
"""Why fused backends fail, by card and by whether flash and efficient were on at the check."""
first_fits: dict[tuple[Device, int], bool] = {}
"""By card and bytes, whether a call that must always go the same way fitted when it first came."""


def tally(patch: str, site: str) -> Tally:
    return _tallies.get((patch, site)) or _tallies.setdefault((patch, site), Tally())


def calls(patch: str) -> int:
    return sum(entry.calls for (name, _), entry in list(_tallies.items()) if name == patch)


def zero_counts() -> None:
    for entry in _tallies.values():
        entry.calls = 0


def forget() -> None:
    """Give failed patches another chance, and count from zero."""
    toolchain.forget()
    launch_failures.clear()
    first_fits.clear()
    for entry in _tallies.values():
        entry.calls, entry.failure, entry.upstream = 0, None, None
        entry.warm.clear()
