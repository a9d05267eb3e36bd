"""The `rocm_boost` logger: to stderr, and never the same message twice."""

from __future__ import annotations

import logging
import sys
from collections.abc import Hashable

LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "off": logging.CRITICAL + 1,
}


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
_said: dict[Hashable, object] = {}


def set_level(name: str) -> None:
    logger.setLevel(LEVELS[name])


def _once(level: int, topic: Hashable, message: str, args: tuple[object, ...]) -> None:
    token = object()
    # `setdefault` is atomic, so two threads cannot both be first.
    if logger.isEnabledFor(level) and _said.setdefault((level, topic), token) is token:
        logger.log(level, message, *args)


def warn_once(topic: Hashable, message: str, *args: object) -> None:
    _once(logging.WARNING, topic, message, args)


def info_once(topic: Hashable, message: str, *args: object) -> None:
    _once(logging.INFO, topic, message, args)


def debug_once(topic: Hashable, message: str, *args: object) -> None:
    _once(logging.DEBUG, topic, message, args)


def forget() -> None:
    """Let every message be said again."""
    _said.clear()


def summary(error: BaseException) -> str:
    """An error in one line. A compiler's message can run to pages, with the cause last."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[-1].strip()[:200]}" if lines else type(error).__name__
