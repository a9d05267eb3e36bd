"""How a child process answers its parent, on the pipe that also carries whatever else it prints."""

from __future__ import annotations

import json
import os
import signal
from collections.abc import Iterator
from typing import IO, Any

_MARK = "rocm-boost answers: "  # Drivers and libraries write to the same pipe.
_MAX_LINE_BYTES, _MAX_LAST_WORDS = 2**16, 200


def send(**message: object) -> None:
    os.write(1, f"\n{_MARK}{json.dumps(message)}\n".encode())


def lines(pipe: IO[bytes]) -> Iterator[str]:
    """Until the pipe ends, and then closes it."""
    with pipe:
        while line := pipe.readline(_MAX_LINE_BYTES):
            yield line.decode(errors="replace").strip()


def is_message(line: str) -> bool:
    return line.startswith(_MARK)


def message_in(line: str) -> dict[str, Any]:
    """Raises ValueError if another writer has cut into the line."""
    return dict(json.loads(line.removeprefix(_MARK)))


def describe_crash(code: int, last_words: str) -> str:
    how = (code < 0 and signal.strsignal(-code)) or f"exit status {code}"
    return f"crashed ({how})" + (f": {last_words[:_MAX_LAST_WORDS]}" if last_words else "")
