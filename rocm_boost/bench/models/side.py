"""The stock or the boosted side of a comparison: its worker, and what that has told so far."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from rocm_boost.bench import stopwatch
from rocm_boost.bench.models import results
from rocm_boost.bench.models.worker import Stopped, Worker
from rocm_boost.tuning import timer


class Side:
    """Once its worker has stopped, every call answers None."""

    def __init__(self, name: str, worker: Worker, folder: Path) -> None:
        self.name, self.worker, self._folder = name, worker, folder
        self.stop: Stopped | None = None
        self.last_answer: dict[str, Any] = {}
        self.first_seconds: list[float] = []
        """Of loading, and of each job's first run."""
        self.samples: list[dict[str, Any]] = []
        self.turn_seconds = 0.0
        self.is_finite: bool | None = None
        """Of the current job's output. None until there is one."""

    def path(self, name: str = "output") -> str:
        return str(self._folder / f"{name}.pt")

    def answer(self, deadline: float, task: str) -> Any:
        try:
            answer = self.worker.answer(deadline, task)
        except Stopped as stop:
            self.stop = stop
            return None
        if isinstance(answer, dict):
            self.last_answer = answer
        return answer

    def call(self, deadline: float, method: str, *arguments: object, task: str = "finish") -> Any:
        if self.stop:
            return None
        self.worker.ask(method, *arguments)
        return self.answer(deadline, task)

    def begin_job(self) -> None:
        self.samples, self.turn_seconds, self.is_finite = [], 0.0, None

    def run(self, job: int, deadline: float) -> float | None:
        """Leaves the output at `path`, and returns the seconds that it took."""
        if (answer := self.call(deadline, "run", job, self.path())) is None:
            return None
        self.is_finite = answer["is_finite"]
        return float(answer["seconds"])

    def take_sample(self, job: int, deadline: float) -> None:
        start = timer.clock()
        sample = self.call(deadline, "sample", job, task="finish a timed run")
        # A trial is paid for once, and is counted apart.
        if sample and not sample["had_trial"]:
            self.samples.append(sample)
            self.turn_seconds = timer.clock() - start

    def figures(self, number: int) -> results.Side:
        if not self.samples:
            return results.Side()
        time = stopwatch.summary([sample["times"][number] for sample in self.samples])
        peaks = [sample["peak_mib"] for sample in self.samples if sample["peak_mib"] is not None]
        spread = time.spread if len(self.samples) > 1 else None
        return results.Side(time.ms, spread, len(self.samples), max(peaks, default=None))
