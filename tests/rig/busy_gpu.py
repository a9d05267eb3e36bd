"""A simulated GPU that something else uses in bursts, with a clock that only its work moves."""

import math
import random

from rocm_boost.tuning.timer import Sample

SYNC_SECONDS = 1e-5
TIME_SLICE = 2e-3


class BusyGpu:
    """During a burst our work goes `slowdown` times slower, or with None takes turns in slices."""

    def __init__(self, seed, busy_share, burst_seconds, slowdown):
        self.now = 0.0
        self._random = random.Random(seed)
        self._busy_share, self._burst, self._slowdown = busy_share, burst_seconds, slowdown
        self._is_busy = self._random.random() < busy_share
        self._change_at = self._length() * self._random.random() if busy_share else math.inf

    def _length(self):
        burst = self._burst or math.exp(self._random.uniform(math.log(0.01), math.log(0.5)))
        mean = burst if self._is_busy else burst * (1 / self._busy_share - 1)
        return mean if self._is_busy else self._random.uniform(0.25 * mean, 1.75 * mean)

    def work(self, seconds):
        while seconds > 1e-12:
            while self._change_at <= self.now:
                self._is_busy = not self._is_busy
                self._change_at += self._length()
            end, pace = self._change_at, 1.0
            if self._is_busy and self._slowdown:
                pace = 1 / self._slowdown
            elif self._is_busy:
                turn = math.floor(self.now / TIME_SLICE + 1e-6)
                end, pace = min(end, (turn + 1) * TIME_SLICE), turn % 2
            done = min(seconds, (end - self.now) * pace)
            self.now = self.now + done / pace if done == seconds else end
            seconds -= done

    def sampler(self, seconds):
        def sample(repeats):
            start = self.now
            self.work(repeats * seconds * self._random.gauss(1, 0.01) + SYNC_SECONDS)
            return Sample((self.now - start) / repeats)

        return sample
