"""The `rocm_boost` logger: to stderr, and never the same message twice."""

from __future__ import annotations

import logging
import sys
from collections.abc import Hashable

from rocm_boost.state import process


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up each time: programs replace it, and pythonw has none."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if sys.stderr is not None:
                sys.stderr.write(f"rocm-boost: {self.format(record)}\n")
                sys.stderr.flush()
        except Exception:
            self.handleError(record)


logger = logging.getLogger("rocm_boost")
if not logger.handlers:
    logger.addHandler(_Stderr())
    logger.propagate = False  # The root logger may write to stdout, which is the program's.
if logger.level == logging.NOTSET:
    logger.setLevel(logging.WARNING)

debug, info, warning = logger.debug, logger.info, logger.warning


def set_level(name: str) -> None:
    logger.setLevel(logging.CRITICAL + 1 if name == "off" else name.upper())


def _once(level: int, topic: Hashable, message: str, args: tuple[object, ...]) -> None:
    token = object()
    # `setdefault` is atomic, so two threads cannot both be first.
    if logger.isEnabledFor(level) and process.logged.setdefault((level, topic), token) is token:
        logger.log(level, message, *args)


def warn_once(topic: Hashable, message: str, *args: object) -> None:
    _once(logging.WARNING, topic, message, args)


def info_once(topic: Hashable, message: str, *args: object) -> None:
    _once(logging.INFO, topic, message, args)


def debug_once(topic: Hashable, message: str, *args: object) -> None:
    _once(logging.DEBUG, topic, message, args)


def summary(error: BaseException) -> str:
    """An error in one line, with the error that it was first raised from."""
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and cause not in chain:
        chain.append(cause)
    outer, root = _line(error), _line(chain[-1])
    return outer if root.split(": ", 1)[-1] in outer else f"{outer}, from {root}"


def _line(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    # A compiler's message ends with the cause. A GPU driver's starts with it, and then advises.
    line = lines[0 if lines[0].startswith(("HIP error", "CUDA error")) else -1].strip()
    name = type(error).__name__
    return f"{name}: {line[:200]}" if line.strip("^") else name
