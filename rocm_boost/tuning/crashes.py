"""Finds out which candidate, if any, took a process down.

While a trial runs, a small file names the candidate that is running at that moment. A file that is
left behind blames it, unless a signal from outside has added to the file.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from io import FileIO
from pathlib import Path

from rocm_boost.tuning import results, signals, store
from rocm_boost.tuning.files import StoreError
from rocm_boost.tuning.results import STOCK, Candidate, Key, Result, Timing

_RECORD_BYTES = 1024


class Witness:
    """Knows which candidate is running, and keeps that in the file, if there is one."""

    def __init__(self, file: FileIO | None = None) -> None:
        self._file = file
        self.running = STOCK

    def note(self, candidate: Candidate, *, is_first_run: bool = False) -> None:
        """Call it before the candidate runs. A first run may take the whole machine down."""
        self.running = candidate
        if self._file is None:
            return
        record = json.dumps([candidate.patch, dict(candidate.parameters)])
        with contextlib.suppress(OSError):  # On a full disk, a crash just goes unrecorded.
            self._file.seek(0)
            self._file.write(record.encode().ljust(_RECORD_BYTES))
            if is_first_run:
                os.fsync(self._file.fileno())

    @property
    def was_signalled(self) -> bool:
        """A signal to the whole group also ends Triton's compiler, which is no kernel's fault."""
        return self._file is not None and os.fstat(self._file.fileno()).st_size > _RECORD_BYTES


@contextlib.contextmanager
def watched(key: Key) -> Iterator[Witness]:
    """For the holder of the card's lock."""
    owner = os.getpid()

    def at_exit() -> None:  # A program that ends does not wait for a trial in a daemon thread.
        if os.getpid() == owner:
            withdraw(key)

    with contextlib.ExitStack() as stack:
        file = None
        with contextlib.suppress(OSError, ValueError, StoreError):
            _path(key).parent.mkdir(parents=True, exist_ok=True)
            stack.callback(atexit.unregister, atexit.register(at_exit))
            stack.callback(withdraw, key)
            file = stack.enter_context(FileIO(_path(key), "w"))
        witness = Witness(file)
        witness.note(STOCK)
        if file:
            stack.enter_context(signals.noted_in(file))
        yield witness


def withdraw(key: Key) -> None:
    with contextlib.suppress(OSError, ValueError, StoreError):
        _path(key).unlink()


def suspect(result: Result) -> Candidate | None:
    """The candidate that a trial is running now, or was running when its process died."""
    try:
        record = _path(result.key).read_bytes()
        patch, parameters = json.loads(record)
        found = Candidate.of(patch, parameters)
    except (OSError, ValueError, TypeError, AttributeError, StoreError):
        # Format 1 kept attempts in the result, and all the candidates of a race at once.
        return result.running[0] if len(result.running) == 1 else None
    return None if found == STOCK else found


def with_crash_noted(result: Result) -> Result:
    """For the holder of the card's lock, who knows that no trial is running."""
    crashed = suspect(result)
    ended = tuple(timing for timing in result.timings if timing.outcome != results.RUNNING)
    result = dataclasses.replace(result, timings=ended)
    return result.noting(Timing(crashed, results.CRASHED)) if crashed else result


def _path(key: Key) -> Path:
    return store.current().path / f"{results.digest(key)}.running"
