"""Locks between processes, on file systems that can lock and on those that cannot."""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path


class Busy(Exception):
    """Another process holds the lock."""


def temporary_folder() -> Path | None:
    """A local folder, which can lock where a home on the network cannot."""
    try:
        return Path(tempfile.gettempdir())
    except OSError:
        return None


@contextlib.contextmanager
def held(path: Path, seconds: float) -> Iterator[bool]:
    """Hold the lock, or raise Busy after so many seconds. Yields False if nobody could hold it."""
    from filelock import FileLock, Timeout

    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock, works = FileLock(path, mode=0o666), True
            try:
                stack.enter_context(lock.acquire(timeout=0))
            except Timeout:
                if works := _can_lock_beside(path):
                    stack.enter_context(lock.acquire(timeout=seconds))
        except Timeout:
            raise Busy(f"another process holds {path}") from None
        except (OSError, ValueError, NotImplementedError):
            works = False
        yield works


def _can_lock_beside(path: Path) -> bool:
    """Many releases of filelock report "no locks here" as "busy", so try one that nobody holds."""
    from filelock import FileLock, Timeout

    private = path.with_name(f"{path.name}.{os.getpid()}.{threading.get_ident()}")
    try:
        with FileLock(private, timeout=0):
            return True
    except Timeout:
        return False
    finally:
        with contextlib.suppress(OSError):
            private.unlink()
