"""Keeps this process's record on disk, from its first use of a GPU or a site to its end.

A thread does the writing, so that a slow or stuck disk never holds up a call. It is started by the
first activity, and sleeps without a timeout whenever there is none.
"""

from __future__ import annotations

import atexit
import contextlib
import enum
import os
import queue
import sys
import threading
import time
from pathlib import Path

from rocm_boost import log, settings
from rocm_boost.hardware import devices
from rocm_boost.runs import folder, program, snapshot
from rocm_boost.runs.program import Run
from rocm_boost.runs.record import Record
from rocm_boost.state import process
from rocm_boost.tuning import signals

# Each pause between writes is a quarter of all before it, so a kill loses a fifth at most.
_FIRST_PAUSE, _GROWTH, _LONGEST_PAUSE = 0.2, 1.25, 30.0
_EXIT_SECONDS = 2.0


class _Message(enum.Enum):
    ACTIVITY = enum.auto()
    EXIT = enum.auto()


class Recorder:
    def __init__(self) -> None:
        self._announced: str | None = None
        """What this process itself has put in the variable that its workers inherit."""
        self.after_fork()

    def after_fork(self) -> None:
        self._announced, self._started = None, time.time()
        self._claim = threading.Lock()
        self._messages: queue.SimpleQueue[_Message] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._program = ""
        self._gpus = frozenset[devices.Device]()
        self.file: Path | None = None

    @property
    def is_on(self) -> bool:
        """Pinned settings are those of `bench` or `tune`, whose calls are not a program's."""
        return not process.settings_are_pinned and settings.RUNS not in process.settings.disabled

    def follow_settings(self) -> None:
        """Name a run for the workers to come, or take that back. It writes nothing."""
        current = os.environ.get(settings.RUN_VARIABLE, "")
        if not (process.is_running and self.is_on):
            if current == self._announced:
                del os.environ[settings.RUN_VARIABLE]
            return
        if not program.inherited_run(current):
            self._announce(program.new_run())
        process.has_unrecorded_activity = False  # Any so far may have come while it was off.
        try:
            devices.when_started(lambda _: process.note_activity())
        except Exception as error:  # Its first call at a site starts the record too.
            log.debug("cannot wait for the GPUs: %r", error)

    def wake(self) -> None:
        try:
            if not (process.is_running and self.is_on):
                return
            self._messages.put(_Message.ACTIVITY)
            if self._claim.acquire(blocking=False):  # Never released: there is only one start.
                self._start()
        except Exception as error:
            _note_unrecorded(signals.our_failure(error))

    def record(self, *, ended: bool = False) -> Record:
        # The process forgets its devices whenever it reads the settings again.
        self._gpus = self._gpus | {each for each in process.devices.copy().values() if each.arch}
        return snapshot.take(self._program, self._started, self._gpus, ended=ended)

    def _announce(self, run: Run) -> None:
        self._announced = os.environ[settings.RUN_VARIABLE] = str(run)

    def _run(self) -> Run:
        """Found late, because a worker may learn of its parent only after it has imported torch."""
        current = os.environ.get(settings.RUN_VARIABLE, "")
        run = program.inherited_run(current)
        if run is None or current == self._announced:
            self._announce(run := program.run_of_siblings() or run or program.new_run())
        return run

    def _start(self) -> None:
        run, where = self._run(), folder.path()
        if where is None or run.is_our_command:
            return
        self._program = run.program or program.own_name()
        self.file = folder.file_of(where, run.id, os.urandom(4).hex())
        self._thread = threading.Thread(
            target=self._keep_writing, args=(self.file,), name="rocm-boost record", daemon=True
        )
        try:
            self._thread.start()
        except RuntimeError as error:  # Python is exiting, or the system allows no more threads.
            _note_unrecorded(log.summary(error))
            return
        atexit.register(self._finish)
        if util := sys.modules.get("multiprocessing.util"):  # Its forked workers skip `atexit`.
            util.Finalize(None, self._finish, exitpriority=0)

    def _finish(self) -> None:
        thread, self._thread = self._thread, None
        if thread:
            self._messages.put(_Message.EXIT)
            thread.join(_EXIT_SECONDS)

    def _keep_writing(self, file: Path) -> None:
        pause, has_ended = 0.0, False
        while not has_ended:
            has_ended = self._messages.get() is _Message.EXIT or self._ends_within(pause)
            process.has_unrecorded_activity = False
            try:
                if self.is_on:
                    is_new = not file.exists()
                    folder.write(file, self.record(ended=has_ended))
                    if is_new:
                        folder.prune(file)
            except OSError as error:  # A full disk may have room again later.
                _note_unrecorded(log.summary(error))
            except Exception as error:
                cause = log.summary(error)
                log.warn_once("runs", "failed to record this run (%s). Nothing else changes", cause)
            pause = min(max(pause * _GROWTH, _FIRST_PAUSE), _LONGEST_PAUSE)

    def _ends_within(self, seconds: float) -> bool:
        with contextlib.suppress(queue.Empty):
            while self._messages.get(timeout=seconds) is not _Message.EXIT:
                pass
            return True
        return False


def _note_unrecorded(cause: str) -> None:
    # No warning: a read-only home would get one from every process, and `status` names the cause.
    log.info_once("runs", "this run is not recorded (%s)", cause)
