"""What `bench` says on stderr while its examples run."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

from rocm_boost import console

Progress = Callable[[int, int, str], None]
"""Hears of each example as it starts: its number, how many there are, and its title."""


def line_by_line(number: int, total: int, title: str) -> None:
    console.error(f"[{number}/{total}] {title}")


@contextlib.contextmanager
def on_one_line() -> Iterator[Progress]:
    """A count that rewrites itself on a terminal, in place of all other output.

    Without a GPU the hosts log a page of tracebacks about the libraries that they miss.
    """
    console.error("no GPU, so checking the examples on the CPU, which can take a minute")
    with _silenced() as stderr:

        def show(line: str) -> None:
            if os.isatty(stderr):
                os.write(stderr, f"\r{line[: console.WIDTH]:<{console.WIDTH}}\r".encode())

        try:
            yield lambda number, total, title: show(f"[{number}/{total}] {title}")
        finally:
            show("")


@contextlib.contextmanager
def _silenced() -> Iterator[int]:
    """Discard what Python and C write. Yields a descriptor of the real stderr."""
    saved = {number: os.dup(number) for number in (1, 2)}
    with open(os.devnull, "wb") as nowhere:
        for number in saved:
            os.dup2(nowhere.fileno(), number)
    # On Windows a console's own stream raises now. A host may keep this one, so it stays open.
    stream = open(  # noqa: SIM115
        2, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False
    )
    try:
        with contextlib.redirect_stdout(stream), contextlib.redirect_stderr(stream):
            yield saved[2]
    finally:
        stream.flush()
        with contextlib.suppress(OSError):
            sys.stderr.flush()
        for number, copy in saved.items():
            os.dup2(copy, number)
            os.close(copy)
