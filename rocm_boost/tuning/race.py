"""Time several ways of making one call, and name the winner."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping, Sequence

from rocm_boost.tuning.results import Way

MARGIN = 1.05
"""How much faster than the incumbent a challenger must be, beyond the noise."""
MAX_ROUNDS = 9
_SAMPLE_SECONDS = 0.003  # Shorter samples measure mostly the wait for the GPU.
_SLOW_SECONDS = 0.1  # Calls this long hardly vary, so two rounds tell the order.
_STALL_SECONDS = 1.0


class Race:
    def __init__(
        self,
        runners: Mapping[Way, Callable[[], object]],
        incumbent: Way,
        clock: Callable[[], float],
        synchronize: Callable[[], None],
        announce: Callable[[Sequence[Way]], None],
    ) -> None:
        """`announce` is told which ways are about to run, before they do."""
        self._runners, self._incumbent = runners, incumbent
        self._clock, self._synchronize, self._announce = clock, synchronize, announce
        self._samples: dict[Way, list[float]] = {way: [] for way in runners}
        self.running = incumbent

    def run(self, deadline: float) -> Way:
        """Interleave warm runners until the order is clear, and return the one to use."""
        field = list(self._runners)
        self._announce([self._incumbent])
        first = self._sample(self._incumbent, 1)
        is_slow = first >= _SLOW_SECONDS
        repeats = min(32, math.ceil(_SAMPLE_SECONDS / max(first, 1e-6)))
        if is_slow:
            self._samples[self._incumbent].append(first)
        else:
            self._announce(field)
        for rounds in range(1, MAX_ROUNDS + 1):
            start = self._clock()
            for way in field:
                if len(self._samples[way]) < rounds:
                    if is_slow:  # A user may kill a long race, and then only one way is blamed.
                        self._announce([way])
                    self._samples[way].append(self._sample(way, repeats))
            is_enough = rounds >= (2 if is_slow else 3)
            # A long compilation must not leave the verdict to one sample of a quick call.
            now = self._clock()
            if now >= deadline and (is_enough or now - start >= _STALL_SECONDS):
                break
            if is_enough:
                field = [way for way in field if self._has_a_chance(way)]
                if self._is_clear(field):
                    break
            field.reverse()  # A card that warms up or throttles must not favour one place.
        winners = [way for way in field if self._beats_incumbent(way)]
        return min(winners, key=self.seconds, default=self._incumbent)

    def seconds(self, way: Way) -> float:
        return statistics.median(self._samples[way])

    def _sample(self, way: Way, repeats: int) -> float:
        self.running, runner = way, self._runners[way]
        self._synchronize()
        start = self._clock()
        for _ in range(repeats):
            runner()
        self._synchronize()
        return (self._clock() - start) / repeats

    def _spread(self, way: Way) -> tuple[float, float]:
        """The best and worst believable time: more samples let more outliers go."""
        samples = sorted(self._samples[way])
        if len(samples) == 1:
            return samples[0] / MARGIN, samples[0] * MARGIN
        outliers = len(samples) // 4
        return samples[outliers], samples[-1 - outliers]

    def _beats_incumbent(self, way: Way) -> bool:
        return self._spread(way)[1] * MARGIN < self._spread(self._incumbent)[0]

    def _has_a_chance(self, way: Way) -> bool:
        if way == self._incumbent:
            return True
        best = self._spread(way)[0]
        if best * MARGIN > self._spread(self._incumbent)[1]:
            return False
        return not any(
            self._beats_incumbent(other) and self._spread(other)[1] < best
            for other in self._runners
        )

    def _is_clear(self, field: list[Way]) -> bool:
        challengers = [way for way in field if way != self._incumbent]
        if not all(self._beats_incumbent(way) for way in challengers):
            return False
        # Between winners this close, it does not matter which is first.
        edges = [edge for way in challengers for edge in self._spread(way)]
        return len(challengers) < 2 or max(edges) <= min(edges) * MARGIN
