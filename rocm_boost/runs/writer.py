"""Keeps one file up to date from a thread, so that a slow or stuck disk never holds up a call."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable
from pathlib import Path

from rocm_boost import log
from rocm_boost.runs import background, folder
from rocm_boost.runs.record import Record
from rocm_boost.state import process

# Each pause is about a quarter of all those before it, so a kill loses about a fifth at most.
_FIRST_PAUSE, _GROWTH, _LONGEST_PAUSE = 0.02, 1.25, 30.0
_EXIT_SECONDS = 2.0


class Writer:
    def __init__(self, file: Path, take_record: Callable[[bool], Record]) -> None:
        """`take_record` is told whether this is the last one."""
        self.file, self._take_record, self._owner = file, take_record, os.getpid()
        self._activity, self._stopping, self._done = (background.Flag() for _ in range(3))
        self._is_stopped = False
        self._error: Exception | None = None

    def start(self) -> None:
        try:
            background.start(self._keep_writing)
        except RuntimeError as error:
            log.info("this run is not recorded (%s)", log.summary(error))
            return
        atexit.register(self._finish)
        if util := sys.modules.get("multiprocessing.util"):  # Its forked workers skip `atexit`.
            util.Finalize(None, self._finish, exitpriority=0)

    def wake(self) -> None:
        self._activity.set()

    def stop(self) -> None:
        """Write once more, and then never again."""
        if not self._is_stopped:
            self._is_stopped = True
            self._stopping.set()
            self._activity.set()

    def _finish(self) -> None:
        if self._owner != os.getpid():  # A forked child has the handler, and not the thread.
            return
        self._owner = 0  # It may be registered twice.
        self.stop()
        self._done.wait(_EXIT_SECONDS)
        # Told here, because logging would add the thread to those that `threading` lists.
        if isinstance(self._error, OSError):
            # No warning: a read-only home would get one from every process. `status` names it.
            log.info("this run is not recorded (%s)", log.summary(self._error))
        elif self._error:
            log.warning("failed to record this run (%s)", log.summary(self._error))

    def _keep_writing(self) -> None:
        pause, is_last = _FIRST_PAUSE, False
        while not is_last:
            self._activity.wait()
            is_last = self._stopping.wait(pause)
            process.has_unrecorded_activity = False
            try:
                is_new = not self.file.exists()
                folder.write(self.file, self._take_record(is_last))
                if is_new:
                    folder.prune(self.file)
                self._error = None
            except Exception as error:  # It goes on: a full disk may have room again later.
                self._error = error
            pause = min(pause * _GROWTH, _LONGEST_PAUSE)
        self._done.set()
