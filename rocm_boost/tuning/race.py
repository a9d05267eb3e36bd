"""Time several candidates on one call, and name the winner."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping, Sequence

from rocm_boost.hardware.devices import Device
from rocm_boost.tuning import timer
from rocm_boost.tuning.results import Candidate

MARGIN = 1.05
"""How much faster than the incumbent a challenger must be, beyond the noise."""
MAX_ROUNDS = 9
_SAMPLE_SECONDS = 0.003  # Shorter samples measure mostly the wait for the GPU.
_SLOW_SECONDS = 0.1  # Calls this long hardly vary, so two rounds tell the order.
_STALL_SECONDS = 1.0


class Race:
    def __init__(
        self,
        runners: Mapping[Candidate, Callable[[], object]],
        incumbent: Candidate,
        device: Device,
        announce: Callable[[Sequence[Candidate]], None],
    ) -> None:
        """`announce` is told which candidates are about to run, before they do."""
        self._runners, self._incumbent = runners, incumbent
        self._device, self._announce = device, announce
        self._samples: dict[Candidate, list[float]] = {candidate: [] for candidate in runners}
        self.running = incumbent

    def run(self, deadline: float) -> Candidate:
        """Interleave warm runners until the order is clear, and return the one to use."""
        remaining = list(self._runners)
        self._announce([self._incumbent])
        first = self._sample(self._incumbent, 1)
        is_slow = first >= _SLOW_SECONDS
        repeats = min(32, math.ceil(_SAMPLE_SECONDS / max(first, 1e-6)))
        if is_slow:
            self._samples[self._incumbent].append(first)
        else:
            self._announce(remaining)
        for rounds in range(1, MAX_ROUNDS + 1):
            start = timer.clock()
            for candidate in remaining:
                if len(self._samples[candidate]) < rounds:
                    if (
                        is_slow
                    ):  # A user may kill a long race, and then only one candidate is blamed.
                        self._announce([candidate])
                    self._samples[candidate].append(self._sample(candidate, repeats))
            is_enough = rounds >= (2 if is_slow else 3)
            # A long compilation must not leave the verdict to one sample of a quick call.
            now = timer.clock()
            if now >= deadline and (is_enough or now - start >= _STALL_SECONDS):
                break
            if is_enough:
                remaining = [candidate for candidate in remaining if self._has_a_chance(candidate)]
                if self._is_clear(remaining):
                    break
            remaining.reverse()  # A card that warms up or throttles must not favour one place.
        winners = [candidate for candidate in remaining if self._beats_incumbent(candidate)]
        return min(winners, key=self.seconds, default=self._incumbent)

    def seconds(self, candidate: Candidate) -> float:
        return statistics.median(self._samples[candidate])

    def _sample(self, candidate: Candidate, repeats: int) -> float:
        self.running = candidate
        return timer.sample(self._runners[candidate], self._device, repeats)

    def _spread(self, candidate: Candidate) -> tuple[float, float]:
        """The fastest and slowest sample, leaving out a quarter at each end as outliers."""
        samples = sorted(self._samples[candidate])
        if len(samples) == 1:
            return samples[0] / MARGIN, samples[0] * MARGIN
        outliers = len(samples) // 4
        return samples[outliers], samples[-1 - outliers]

    def _beats_incumbent(self, candidate: Candidate) -> bool:
        return self._spread(candidate)[1] * MARGIN < self._spread(self._incumbent)[0]

    def _has_a_chance(self, candidate: Candidate) -> bool:
        if candidate == self._incumbent:
            return True
        best = self._spread(candidate)[0]
        if best * MARGIN > self._spread(self._incumbent)[1]:
            return False
        return not any(
            self._beats_incumbent(other) and self._spread(other)[1] < best
            for other in self._runners
        )

    def _is_clear(self, remaining: list[Candidate]) -> bool:
        challengers = [candidate for candidate in remaining if candidate != self._incumbent]
        if not all(self._beats_incumbent(candidate) for candidate in challengers):
            return False
        # Between winners this close, it does not matter which is first.
        edges = [edge for candidate in challengers for edge in self._spread(candidate)]
        return len(challengers) < 2 or max(edges) <= min(edges) * MARGIN
