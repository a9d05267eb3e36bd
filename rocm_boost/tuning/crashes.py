"""Finds out which candidate, if any, took a process down.

While a trial runs, a small file names the candidate that is running at that moment. A file that is
left behind blames it, unless a signal from outside has added to the file.
"""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import json
import os
import signal
import sys
from collections.abc import Iterator
from io import FileIO
from pathlib import Path

from rocm_boost.tuning import results, store
from rocm_boost.tuning.files import StoreError
from rocm_boost.tuning.results import STOCK, Candidate, Key, Result, Timing

_RECORD_BYTES = 1024
_FROM_OUTSIDE = () if sys.platform == "win32" else (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Witness:
    def __init__(self, file: FileIO | None = None) -> None:
        self._file = file
        self.running = STOCK

    def note(self, candidate: Candidate, *, is_first_run: bool = False) -> None:
        """Call it before the candidate runs. A first run may take the whole machine down."""
        self.running = candidate
        if self._file is None:
            return
        record = json.dumps([candidate.patch, dict(candidate.parameters)])
        with contextlib.suppress(OSError):  # A full disk costs only the memory of a crash.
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
    with contextlib.ExitStack() as stack:
        file = None
        with contextlib.suppress(OSError, ValueError, StoreError):
            _path(key).parent.mkdir(parents=True, exist_ok=True)
            stack.callback(withdraw, key)
            file = stack.enter_context(FileIO(_path(key), "w"))
        witness = Witness(file)
        witness.note(STOCK)
        for number in _FROM_OUTSIDE if file else ():
            if signal.getsignal(number) is not signal.SIG_IGN:
                # Unlike a Python handler, this works from any thread and delays nothing. It
                # appends a traceback, and then the signal does what it would have done.
                faulthandler.register(number, file, all_threads=False, chain=True)  # type: ignore[arg-type]
                stack.callback(faulthandler.unregister, number)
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
