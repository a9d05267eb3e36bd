"""A thread that the program cannot tell is there, and that sleeps while it has nothing to do."""

from __future__ import annotations

import contextlib
import signal
import sys

# Not `threading`: programs join every thread that it lists. Both names are bound at once, because
# gevent replaces them later, and its thread waiting for a real lock would stop the whole process.
from _thread import allocate_lock, start_new_thread
from collections.abc import Callable, Iterator


class Flag:
    """Like `threading.Event`, but each wait lowers it, and a signal handler may raise it."""

    def __init__(self) -> None:
        self._lock = allocate_lock()
        self._lock.acquire()

    def set(self) -> None:
        with contextlib.suppress(RuntimeError):  # It is set already.
            self._lock.release()

    def wait(self, seconds: float = -1) -> bool:
        return self._lock.acquire(timeout=seconds)


def start(function: Callable[[], None]) -> None:
    """Raises RuntimeError if Python is exiting, or the system allows no more threads."""
    with _signals_blocked():  # The thread inherits that, so every signal stays the program's.
        start_new_thread(function, ())


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
