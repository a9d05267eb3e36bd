"""Gives one model's stock and boosted workers their turns, and ends by a deadline."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from rocm_boost.bench import rows
from rocm_boost.bench.models import environment
from rocm_boost.bench.models.catalog import Model
from rocm_boost.bench.models.check import Check
from rocm_boost.bench.models.results import BOOSTED, INCOMPLETE, STOCK, Result, Row
from rocm_boost.bench.models.side import Side
from rocm_boost.bench.models.worker import Broken, Late, Worker
from rocm_boost.tuning import timer

PROGRAM = f"{__package__}.program:Program"
MIN_ROUNDS, MAX_ROUNDS = 2, 8
ROUNDS_SECONDS = 20.0
"""No round beyond the minimum starts after this long."""
_CHECK_SECONDS = 3.0
"""Kept back for comparing the outputs."""
_FIRST_RUN_SHARE = 0.6
"""Of the time that is left: what the boosted side may take before stock has had its turn."""
_LOAD_SHARE = 0.85
_MARGIN = 1.25


class Comparison:
    def __init__(
        self, model: Model, result: Result, folder: Path, progress: Callable[[str], None]
    ) -> None:
        self._model, self._result, self._folder, self._progress = model, result, folder, progress

    def run(self, gpu: int, deadline: float) -> None:
        with self._side(STOCK, gpu, deadline) as stock, self._side(BOOSTED, gpu, deadline) as boost:
            self._stock, self._boosted = stock, boost
            self._load(deadline)
            pending = iter(self._result.rows)
            for job, titles in enumerate(self._model.jobs):
                # Later jobs are longer. One may run over its part: a worker that is cut off
                # would lose the later ones too.
                part = 1 / (len(self._model.jobs) - job) ** 2
                found = [next(pending) for _ in titles]
                self._run_job(job, found, _part_of(deadline, part), deadline)
                self._note_costs()

    @contextlib.contextmanager
    def _side(self, name: str, gpu: int, deadline: float) -> Iterator[Side]:
        variables = environment.variables(self._folder / name, is_boosted=name == BOOSTED, gpu=gpu)
        with contextlib.closing(
            Worker(PROGRAM, self._model.builder, variables, deadline)
        ) as worker:
            yield Side(name, worker, self._folder / name)

    def _load(self, deadline: float) -> None:
        """Side by side: an engine takes minutes to start, nearly all of them on the CPU."""
        self._progress("loading")
        sides, limit = (self._stock, self._boosted), _part_of(deadline, _LOAD_SHARE)
        for side in sides:
            side.worker.ask("load", self._model.shape)
        for side in sides:
            if loaded := side.answer(limit, "start"):
                side.first_seconds.append(loaded["seconds"])

    def _run_job(self, job: int, found: list[Row], goal: float, deadline: float) -> None:
        stock, boosted = sides = self._stock, self._boosted
        limit = deadline - _CHECK_SECONDS
        for side in sides:
            side.begin_job()
        self._first_run(boosted, job, _part_of(limit, _FIRST_RUN_SHARE))
        # Now, since stock may use up all the time. A sample from the rounds will replace it.
        boosted.take_sample(job, _part_of(limit, _FIRST_RUN_SHARE))
        self._first_run(stock, job, limit)
        check = Check(self._model.tolerance, stock, boosted, job)
        check.judge(deadline)
        if not check.is_wrong:
            self._take_rounds(job, min(goal, limit), limit)
            # A later trial may have changed what runs, and so what has been timed.
            if _fits(boosted.turn_seconds, limit) and boosted.run(job, limit) is not None:
                check.judge(deadline)
        outcome, reason = self._outcome(check)
        for number, row in enumerate(found):
            row.outcome, row.reason, row.difference = outcome, reason, check.difference
            if outcome in (rows.OK, INCOMPLETE):
                row.stock, row.boosted = (side.figures(number) for side in sides)
            if outcome == rows.OK and row.stock.ms and row.boosted.ms:
                row.ratio = row.stock.ms / row.boosted.ms

    def _first_run(self, side: Side, job: int, deadline: float) -> None:
        if not side.stop:
            self._progress(f"first {side.name} run{self._which(job)}")
        if (seconds := side.run(job, deadline)) is not None:
            side.first_seconds.append(seconds)

    def _take_rounds(self, job: int, goal: float, deadline: float) -> None:
        """Stock, boosted, boosted, stock and so on, so that drift hits both alike."""
        sides = [side for side in (self._stock, self._boosted) if not side.stop]
        if sides:
            self._progress("timing" + self._which(job))
        start, early = timer.clock(), len(self._boosted.samples)
        for number in range(MAX_ROUNDS):
            if number >= MIN_ROUNDS and timer.clock() - start > ROUNDS_SECONDS:
                break
            for side in sides[:: -1 if number % 2 else 1]:
                if _fits(side.turn_seconds, goal if side.samples else deadline):
                    side.take_sample(job, deadline)
        self._boosted.samples = self._boosted.samples[early:] or self._boosted.samples

    def _outcome(self, check: Check) -> tuple[str, str | None]:
        stock, boosted = sides = self._stock, self._boosted
        if check.is_wrong:
            return rows.WRONG, check.remark
        if failure := boosted.last_answer.get("failure"):
            return rows.FAILED, failure
        if isinstance(boosted.stop, Broken) and not isinstance(stock.stop, Broken):
            return rows.FAILED, f"{BOOSTED} {boosted.stop}"
        if stock.stop and str(stock.stop) == str(boosted.stop):
            return INCOMPLETE, f"both {stock.stop}"
        # Being cut off in a late round takes nothing from the earlier ones.
        has_enough = [s for s in sides if s.samples and isinstance(s.stop, Late | None)]
        lacks = [
            f"{side.name} {side.stop or 'had no time for a timed run'}"
            for side in sides
            if side not in has_enough
        ]
        if lacks or not check.is_right:
            causes = "; ".join(filter(None, [*lacks, check.remark]))
            return INCOMPLETE, causes or "no time was left for the check"
        return rows.OK, check.remark

    def _note_costs(self) -> None:
        result, told = self._result, self._boosted.last_answer
        for side in (self._stock, self._boosted):
            if len(side.first_seconds) > len(self._model.jobs):
                result.first_run_seconds[side.name] = sum(side.first_seconds)
        result.trial_seconds, result.patches = told.get("trial_seconds"), told.get("patches")
        result.variables = told.get("variables", [])

    def _which(self, job: int) -> str:
        return f" ({job + 1} of {len(self._model.jobs)})" if len(self._model.jobs) > 1 else ""


def _part_of(deadline: float, part: float) -> float:
    now = timer.clock()
    return now + part * (deadline - now)


def _fits(seconds: float, deadline: float) -> bool:
    return timer.clock() + _MARGIN * seconds < deadline
