"""Finds the card, and shares the command's time out among the models."""

from __future__ import annotations

import contextlib
import functools
import signal
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rocm_boost import console
from rocm_boost.bench.models import environment
from rocm_boost.bench.models.catalog import Model
from rocm_boost.bench.models.comparison import Comparison
from rocm_boost.bench.models.results import Result
from rocm_boost.bench.models.worker import Worker
from rocm_boost.hardware.devices import Device
from rocm_boost.tuning import timer

SECONDS = 580.0
"""What is left of ten minutes goes on ending a stuck worker, and on removing its caches."""
_PROBE_SECONDS = 90.0


class Card(NamedTuple):
    device: Device
    free_bytes: int


def find_card() -> Card:
    """Raises Stopped if torch cannot tell."""
    deadline = timer.clock() + _PROBE_SECONDS
    with _scratch() as folder:
        variables = environment.variables(folder, is_boosted=False)
        worker = Worker(f"{__package__}.program:Probe", "", variables, deadline)
        with contextlib.closing(worker):
            worker.ask("card")
            device, free_bytes = worker.answer(deadline)
    return Card(Device(**device), free_bytes)


def run(models: Sequence[Model], found: Sequence[Result], gpu: int, deadline: float) -> None:
    """Fills in each model's result. The time that one does not use goes to those after it."""
    runnable = []
    for model, result in zip(models, found, strict=True):
        if model.obstacle:
            for row in result.rows:
                row.reason = model.obstacle
        else:
            runnable.append((model, result))
    for number, (model, result) in enumerate(runnable):
        shares = sum(later.share for later, _ in runnable[number:])
        seconds = (deadline - timer.clock()) * model.share / shares
        heading = f"[{number + 1}/{len(runnable)}] {model.title}"
        progress = functools.partial(_tell, heading, timer.clock() + seconds)
        with _scratch() as folder:
            Comparison(model, result, folder, progress).run(gpu, timer.clock() + seconds)


def _tell(heading: str, deadline: float, step: str) -> None:
    console.error(f"{heading}: {step}; at most {max(deadline - timer.clock(), 0):.0f} s left")


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="boost-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@contextlib.contextmanager
def signals_interrupt() -> Iterator[None]:
    """A request to end acts as Ctrl-C does, so that the workers and their folders go too."""
    known = (getattr(signal, n) for n in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, n))
    # One that is ignored, as under nohup, stays so.
    numbers = [n for n in (signal.SIGINT, *known) if signal.getsignal(n) is not signal.SIG_IGN]

    def interrupt(*_: object) -> None:
        for number in numbers:  # A second one must not cut the clean-up short.
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    before = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
