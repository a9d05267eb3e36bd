"""Decides whether this process is recorded, from when, and as part of which run."""

from __future__ import annotations

import os
import threading
import time
from pathlib import Path

from rocm_boost import log, settings
from rocm_boost.hardware import devices
from rocm_boost.hardware.devices import Device
from rocm_boost.runs import folder, program, snapshot
from rocm_boost.runs.program import Run
from rocm_boost.runs.record import Record
from rocm_boost.runs.writer import Writer
from rocm_boost.state import process
from rocm_boost.tuning import signals


class Recorder:
    def __init__(self) -> None:
        self._gpus = frozenset[Device]()
        self._start_afresh()

    def after_fork(self) -> None:
        # A GPU that the parent has started is of no use to the child.
        self._gpus = frozenset(each for each in self._gpus if not each.is_gpu)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._started, self._program = time.time(), ""
        self._own_run: Run | None = None
        """The run that this process has named, if it inherited none."""
        self._first_wake = threading.Lock()
        self._writer: Writer | None = None

    @property
    def file(self) -> Path | None:
        """None unless it is recording."""
        return self._writer.file if self._writer and _is_wanted() else None

    def follow_settings(self) -> None:
        """Name a run for the workers to come, or take that back. It starts no thread or file."""
        current = os.environ.get(settings.RUN_VARIABLE, "")
        if self._writer and not _is_wanted():
            self._writer.stop()
        if not (process.is_running and _is_wanted()):
            if self._own_run and current == str(self._own_run):
                del os.environ[settings.RUN_VARIABLE]
            return
        if not program.inherited_run(current):
            self._own_run = self._own_run or program.new_run()
            os.environ[settings.RUN_VARIABLE] = str(self._own_run)
        try:
            if process.settings.arch:  # The CPU stands for a GPU, and needs no start.
                self._gpus |= {devices.get(devices.CPU)}
                process.has_unrecorded_activity = False
            devices.when_started(self._note_gpus)
        except Exception as error:
            log.debug("cannot wait for the GPUs: %r", error)

    def wake(self) -> None:
        """A process that stays on the CPU is left alone."""
        if not (self._gpus and process.is_running and _is_wanted()):
            return
        if self._first_wake.acquire(blocking=False):  # Never released: there is only one start.
            try:
                self._start()
            except Exception as error:
                log.warning("failed to record this run (%s)", signals.our_failure(error))
        if self._writer:
            self._writer.wake()

    def record(self, ended: bool = False) -> Record:
        return snapshot.take(self._program, self._started, self._gpus, ended=ended)

    def _note_gpus(self, gpus: list[Device]) -> None:
        self._gpus |= {gpu for gpu in gpus if gpu.arch}
        self.wake()

    def _start(self) -> None:
        # Found only now, because a worker may learn of its parent after it has imported torch.
        run = program.inherited_run(os.environ.get(settings.RUN_VARIABLE, "")) or self._own_run
        if run is None or run == self._own_run:
            run = program.run_of_siblings() or run or program.new_run()
            os.environ[settings.RUN_VARIABLE] = str(run)
        if run.is_our_command or not (where := folder.path()):
            return
        self._program = run.program or program.own_name()
        token = folder.MAIN if run == self._own_run else os.urandom(4).hex()
        self._writer = Writer(folder.file_of(where, run.id, token), self.record)
        self._writer.start()


def _is_wanted() -> bool:
    """Pinned settings are those of `bench` or `tune`, whose calls are not a program's."""
    return not process.settings_are_pinned and settings.RUNS not in process.settings.disabled
