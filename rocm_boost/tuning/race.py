"""Times several candidates in turns, and compares them despite noise.

Other work on the GPU only ever adds time. So a sample near its candidate's fastest is *calm*, and
two candidates are compared over the rounds in which both were calm.
"""

from __future__ import annotations

import math
import random
import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Generic, TypeVar

from rocm_boost.tuning import timer
from rocm_boost.tuning.timer import Sample, Sampler

Lane = TypeVar("Lane", bound=Hashable)

MIN_SECONDS = 0.6
"""Longer than most bursts of other work. A race inside one burst could look calm throughout."""
_BRIEF_SHARE = 0.25
_MAX_SECONDS = 3.0
_MAX_ROUNDS = 200
_SAMPLE_SECONDS = 0.003  # Shorter samples measure mostly the wait for the GPU.
_MAX_REPEATS = 256
_CALM = 1.2
"""A calm sample takes at most so many times the fastest. A card that warms up or reaches its power
limit slows down by less."""
_MIN_CALM_SHARE = 0.9
_CALM_ROUNDS, _NOISY_ROUNDS = 6, 12
_STEADY = 1.04
_QUIET_LANDSLIDE, _NOISY_LANDSLIDE = 1.5, 3.0
"""Speed ratios that end a race early. Other work on the GPU can hide such a lead, but hardly
cause one."""
_LONG_SECONDS = 2.0
"""A call this long averages over the bursts by itself."""


def fewest_rounds(seconds: float) -> int:
    """The rounds that calls of this length need, if every round gives the same ratios."""
    return 2 if seconds >= _LONG_SECONDS else 4


class Race(Generic[Lane]):
    def __init__(
        self, rivals: Mapping[Lane, Lane], *, is_brief: bool = False, growth: float = 1.0
    ) -> None:
        """`rivals` says what each challenger is compared with.

        `growth` is how many times more work the program's call has than the one that is timed.
        """
        self._rivals, self._growth = rivals, growth
        self._min_seconds = MIN_SECONDS * (_BRIEF_SHARE if is_brief else 1)
        self._samples: dict[Lane, list[Sample]] = {lane: [] for lane in (*rivals.values(), *rivals)}

    def run(
        self, samplers: Mapping[Lane, Sampler], announce: Callable[[Lane], None], limit: float
    ) -> None:
        """Call `announce` before each sample. After `limit` seconds, end even if it is noisy."""

        def take(lane: Lane, repeats: int) -> Sample:
            announce(lane)
            return samplers[lane](repeats)

        order, shuffle = list(self._samples), random.Random(0).shuffle
        best = {lane: take(lane, 1).seconds for lane in dict.fromkeys(self._rivals.values())}
        start = timer.clock()
        for rounds in range(1, _MAX_ROUNDS + 1):
            # As many repeats as the rival has, so that waiting for the GPU weighs alike on both.
            repeats = {lane: _repeats(best[self._rivals.get(lane, lane)]) for lane in order}
            for lane in order:
                self._samples[lane].append(take(lane, repeats[lane]))
            best = {lane: min(best[lane], self._samples[lane][-1].seconds) for lane in best}
            if rounds % 2:  # Reversed, so that a card that warms up or throttles favours nobody.
                order.reverse()
            else:  # Shuffled, so that periodic bursts of other work do not either.
                shuffle(order)
            if self._is_enough(rounds, timer.clock() - start, limit, max(best.values())):
                return

    def seconds(self, lane: Lane) -> float:
        times = self._times(lane)
        limit = min(times) * _CALM
        return statistics.median(time for time in times if time <= limit)

    def speed(self, challenger: Lane) -> float:
        """Its speed as a multiple of its rival's."""
        ratios = self._ratios(challenger)
        calm = [ratios[turn] for turn in self._calm(challenger)]
        # Over all rounds too, or a candidate that is only sometimes fast would pass for a fast one.
        usual = sum(self._times(self._rivals[challenger])) / sum(self._times(challenger))
        best = self.seconds(self._rivals[challenger]) / self.seconds(challenger)
        return min(statistics.median(calm or [best]), max(statistics.median(ratios), usual))

    def added_python(self, challenger: Lane) -> float:
        """The Python that it takes beyond its rival's, as a share of its rival's whole time."""
        rival = self._rivals[challenger]
        ours, theirs = (
            min(sample.python_seconds for sample in self._samples[lane])
            for lane in (challenger, rival)
        )
        return (ours - theirs) / (self.seconds(rival) * self._growth)

    def _was_quiet(self) -> bool:
        """Whether nothing else seems to have used the GPU meanwhile."""
        rounds = min(map(len, self._samples.values()))
        return self._is_steady() or self._calm_rounds() >= max(
            _CALM_ROUNDS, rounds * _MIN_CALM_SHARE
        )

    @property
    def is_conclusive(self) -> bool:
        """Whether a second race could hardly disagree."""
        return self._was_quiet() or self._is_landslide()

    def _is_landslide(self) -> bool:
        rounds = min(map(len, self._samples.values()))
        if rounds < _NOISY_ROUNDS or self._calm_rounds() < _CALM_ROUNDS:
            return False
        lead = _QUIET_LANDSLIDE if self._was_quiet() else _NOISY_LANDSLIDE
        return all(self.speed(each) >= lead for each in self._rivals)

    def _is_enough(self, rounds: int, seconds: float, limit: float, call_seconds: float) -> bool:
        if self._is_landslide():
            return True
        if seconds < self._min_seconds or rounds < fewest_rounds(call_seconds):
            return False
        if self._was_quiet() or seconds >= limit:
            return True
        if call_seconds >= _LONG_SECONDS:
            return rounds >= _CALM_ROUNDS // 2
        is_clear = self._calm_rounds() >= _CALM_ROUNDS or seconds >= _MAX_SECONDS
        return is_clear and rounds >= _NOISY_ROUNDS

    def _is_steady(self) -> bool:
        return all(
            len(self._calm(lane)) == len(ratios) and max(ratios) <= min(ratios) * _STEADY
            for lane, ratios in zip(self._rivals, map(self._ratios, self._rivals), strict=True)
        )

    def _calm_rounds(self) -> int:
        return min(len(self._calm(lane)) for lane in self._rivals)

    def _times(self, lane: Lane) -> list[float]:
        return [max(sample.seconds, 1e-9) for sample in self._samples[lane]]

    def _ratios(self, challenger: Lane) -> list[float]:
        pairs = zip(self._times(self._rivals[challenger]), self._times(challenger), strict=True)
        return [theirs / ours for theirs, ours in pairs]

    def _calm(self, challenger: Lane) -> Sequence[int]:
        """The rounds in which both it and its rival were calm."""
        both = self._times(challenger), self._times(self._rivals[challenger])
        limits = [min(times) * _CALM for times in both]
        return [
            turn
            for turn, (ours, theirs) in enumerate(zip(*both, strict=True))
            if ours <= limits[0] and theirs <= limits[1]
        ]


def _repeats(seconds: float) -> int:
    return min(_MAX_REPEATS, math.ceil(_SAMPLE_SECONDS / max(seconds, 1e-9)))
