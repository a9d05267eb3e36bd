"""What a speed-up saves on one call, going by its trial. No call of the program's is timed."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from rocm_boost.dispatch.call import Spec
from rocm_boost.tuning.results import STOCK, Candidate, Result, Saving


class Gain(NamedTuple):
    speedup: float | None = None
    seconds: float | None = None
    """None where the trial's timings do not say."""


def estimate(spec: Spec, candidate: Candidate, result: Result | None) -> Gain:
    if not (result and (stock := result.ms(STOCK)) and (ours := result.ms(candidate))):
        return Gain()
    # We see neither how often a graph is replayed, nor a size that only the GPU knows.
    if spec.replayed or spec.lookalikes():
        return Gain(stock / ours)
    # Format 1 kept no `work`, so its results speak only for the very size that was timed.
    timed_work = result.work or (spec.work if result.example == spec.example else None)
    if not timed_work:
        return Gain(stock / ours)
    at_edges = result.savings if candidate == result.choice else ()
    ms = _saving_at(spec.work, [*at_edges, Saving(timed_work, stock - ours)])
    return Gain(stock / ours, ms / 1e3)


def _saving_at(work: int, timed: Iterable[Saving]) -> float:
    """On straight lines between the timed sizes, since part of a saving may not grow at all."""
    points = sorted(({0: 0.0} | dict(timed)).items())
    below, above = next((pair for pair in pairwise(points) if work <= pair[1][0]), points[-2:])
    (low_work, low_ms), (high_work, high_ms) = below, above
    slope = (high_ms - low_ms) / (high_work - low_work)
    if work > high_work:  # Noise in a short last stretch must not be multiplied.
        slope = max(min(slope, high_ms / high_work), 0)
    return high_ms + slope * (work - high_work)
