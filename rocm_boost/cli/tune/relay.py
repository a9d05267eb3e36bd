"""Runs the user's command as if nothing stood between it and the shell."""

from __future__ import annotations

import contextlib
import os
import queue
import select
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rocm_boost import console

NOT_RUNNABLE, NOT_FOUND = 126, 127  # As in a shell.

_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_POLL_SECONDS = 0.05
_ECHO_SECONDS = 0.5
_BYSTANDER = """
import os, signal, sys
for number in sys.argv[1:]:
    signal.signal(int(number), lambda number, _: os.write(1, bytes([number])))
os.write(1, bytes([0]))
os.read(0, 1)
"""


class Ending(NamedTuple):
    status: int
    """As a shell reports it: 128 plus the signal's number, if one ended the command."""
    started: bool = True
    signalled: bool = False
    """Whether someone sent this process a signal meanwhile."""


def run(command: Sequence[str], variables: Mapping[str, str]) -> Ending:
    """The command shares our streams and process group, so the terminal and job control work."""
    known = (getattr(signal, name) for name in _SIGNALS if hasattr(signal, name))
    # One that is ignored, as under nohup, must stay so for the command.
    numbers = [int(number) for number in known if signal.getsignal(number) is not signal.SIG_IGN]
    with _caught(numbers) as received, _Bystander(numbers) as bystander:
        try:
            child = subprocess.Popen(command, env={**os.environ, **variables}, close_fds=False)
        except OSError as error:
            console.error(f"cannot run {command[0]}: {error.strerror or error}")
            status = NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_RUNNABLE
            return Ending(status, started=False)
        signalled = False
        while child.poll() is None:
            with contextlib.suppress(queue.Empty):
                number, signalled = received.get(timeout=_POLL_SECONDS), True
                if not bystander.has_reached(child, number):
                    child.send_signal(number)
        status = child.returncode if child.returncode >= 0 else 128 - child.returncode
        return Ending(status, signalled=signalled or not received.empty())


@contextlib.contextmanager
def _caught(numbers: Sequence[int]) -> Iterator[queue.SimpleQueue[int]]:
    received: queue.SimpleQueue[int] = queue.SimpleQueue()
    before = {n: signal.signal(n, lambda number, _: received.put(number)) for n in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class _Bystander(contextlib.ExitStack):
    """An idle process in our group, which echoes the signals that it gets.

    Ctrl-C reaches the whole group, and a second copy from us would cut the command's clean-up
    short. `kill PID` reaches us alone. Nothing but a third process can tell the two apart.
    """

    def __init__(self, numbers: Sequence[int]) -> None:
        super().__init__()
        self._echoed = bytearray()
        if sys.platform != "win32":
            command = [sys.executable, "-I", "-S", "-c", _BYSTANDER, *map(str, numbers)]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self.enter_context(process)  # Closing its input ends it, and so does our death.
            assert process.stdout is not None
            self._pipe = process.stdout.fileno()
            os.read(self._pipe, 1)

    def has_reached(self, child: subprocess.Popen[bytes], number: int) -> bool:
        """Whether `child` got this signal when we did."""
        if sys.platform == "win32":
            return True  # A console's events reach all of its processes.
        while number not in self._echoed:
            ready, _, _ = select.select([self._pipe], [], [], _ECHO_SECONDS)
            if not (ready and (echo := os.read(self._pipe, 64))):
                return False
            self._echoed += echo
        self._echoed.remove(number)
        try:
            return os.getpgid(child.pid) == os.getpgrp()
        except ProcessLookupError:
            return True
