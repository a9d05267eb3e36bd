"""Output for every command: outside text stays text, and no terminal or pipe makes it fail."""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
import sys
import textwrap
from typing import IO, TYPE_CHECKING, Any, TextIO, cast

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

# Control characters, line separators, overrides of text direction, and undecodable bytes.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
WIDTH = 79
INTERRUPTED = 130
"""The exit status after Ctrl-C."""


def wrap(
    text: str, indent: str = "", width: int = WIDTH, max_lines: int | None = None
) -> list[str]:
    return textwrap.wrap(
        text,
        width,
        initial_indent=indent,
        subsequent_indent=indent,
        break_on_hyphens=False,  # Patch names have hyphens, and must stay whole.
        max_lines=max_lines,
        placeholder=" ...",
    )


def printable(value: object) -> str:
    """`value` with whatever a terminal would act on spelled out. Newlines stay."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(value))


def text(value: object, style: str = "") -> Text:
    """Outside text for a table cell or a styled line."""
    from rich.text import Text

    return Text(printable(value), style=style)


def create(*, stderr: bool = False) -> Console:
    """A console that takes no string for markup. rich itself honours `NO_COLOR`."""
    # Imported here: it is slow, and `--json` needs none of it.
    from rich.console import Console

    class LiteralConsole(Console):
        def render_str(self, text: str, **options: Any) -> Text:
            return super().render_str(printable(text), **{**options, "markup": False})

    stream = _Forgiving(sys.stderr if stderr else sys.stdout)
    # rich would take a pipe's width from whichever other stream is a terminal.
    piped = not stream.isatty() and not os.environ.get("COLUMNS", "").isdigit()
    return LiteralConsole(
        file=cast("IO[str]", stream),
        width=80 if piped else None,
        markup=False,
        emoji=False,
        highlight=False,
    )


def print_json(document: object) -> None:
    """ASCII only, so that every console and pipe carries it unchanged."""
    _Forgiving(sys.stdout).write(json.dumps(document, indent=2) + "\n")


def error(message: object) -> None:
    _Forgiving(sys.stderr).write(f"rocm-boost: {printable(message)}\n")


def harden_streams() -> None:
    """Escape what the console's encoding lacks, for text that does not pass through here."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            with contextlib.suppress(OSError, ValueError):
                stream.reconfigure(errors="backslashreplace")


class _Forgiving:
    """A stream that outlives its reader (`| head`), so that a command still finishes its work."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()  # pythonw has no streams.
        self.encoding = getattr(stream, "encoding", None) or "utf-8"

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, data: str) -> int:
        try:
            self._stream.write(data.encode(self.encoding, "backslashreplace").decode(self.encoding))
            self._stream.flush()
        except OSError as failure:
            # Windows reports a closed pipe as a plain "invalid argument".
            if not isinstance(failure, BrokenPipeError) and os.name != "nt":
                raise
            self._discard()
        return len(data)

    def flush(self) -> None:
        self.write("")

    def _discard(self) -> None:
        # Python flushes the stream again at exit, and would complain.
        with contextlib.suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())
