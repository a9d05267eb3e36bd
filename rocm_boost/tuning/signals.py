"""Tells a signal from outside apart from a candidate's crash, without changing what it does."""

from __future__ import annotations

import contextlib
import faulthandler
import signal
import sys
import traceback
from collections.abc import Iterator
from io import FileIO

from rocm_boost import log

_FROM_OUTSIDE = () if sys.platform == "win32" else (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


@contextlib.contextmanager
def noted_in(file: FileIO) -> Iterator[None]:
    """A signal that would end the process first adds a traceback to the file."""
    with contextlib.ExitStack() as stack:
        for number in _FROM_OUTSIDE:
            if (handler := signal.getsignal(number)) is not signal.SIG_IGN:
                # Unlike a Python handler, this works from any thread and delays nothing.
                faulthandler.register(number, file, all_threads=False, chain=True)
                stack.callback(_unregister, number, handler)
        yield


def _unregister(number: int, handler_before: object) -> None:
    if signal.getsignal(number) is handler_before:
        faulthandler.unregister(number)
        return
    # The main thread has set a handler meanwhile, which `unregister` would take away again.
    # Only that thread may call `signal.signal`, so this does what it does underneath.
    import ctypes

    address, api = ctypes.c_void_p, ctypes.pythonapi
    get = ctypes.PYFUNCTYPE(address, ctypes.c_int)(("PyOS_getsig", api))
    put = ctypes.PYFUNCTYPE(address, ctypes.c_int, address)(("PyOS_setsig", api))
    programs = get(number)
    faulthandler.unregister(number)
    put(number, programs)


def is_from_a_handler(error: BaseException) -> bool:
    """Whether the program's own signal handler raised it, as a timeout by SIGALRM does."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(getattr(each, "func", each), "__code__", None) for each in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def our_failure(error: Exception) -> str:
    """The error's summary. If the program's own signal handler raised it, it is raised again."""
    if is_from_a_handler(error):
        raise error
    return log.summary(error)
