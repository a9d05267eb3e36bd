"""What a speed-up saves on one call, going by its trial. No call of the program's is timed."""

from __future__ import annotations

import math
from typing import NamedTuple

from rocm_boost.dispatch.call import Spec
from rocm_boost.tuning.results import STOCK, Candidate, Result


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
    growth = min(spec.work / timed_work, 1 if spec.is_bound_by_weights else math.inf)
    return Gain(stock / ours, (stock - ours) / 1e3 * growth)
