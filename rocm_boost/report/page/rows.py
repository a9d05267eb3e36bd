"""The page is a list of rows: labels on the left, and a text that wraps beside them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rocm_boost import console

Report = Mapping[str, Any]
"""What `status --json` prints, or a part of it."""

_MAX_WIDTH = 100
_MAX_TEXT = 600  # A variable can hold anything.


class Row(NamedTuple):
    labels: Sequence[tuple[str, str]]
    """Each is padded, and has its style."""
    text: str
    max_lines: int | None = None


BLANK = Row((), "")


def labelled(label: str, text: str, style: str = "bold", max_lines: int | None = None) -> Row:
    return Row([(f"{label:<9} ", style)], text, max_lines)


def count(number: int, noun: str, plural: str = "s") -> str:
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def show(rows: Iterable[Row]) -> None:
    screen = console.create()
    width = min(screen.width, _MAX_WIDTH)
    for labels, body, max_lines in rows:
        indent = sum(len(label) for label, _ in labels)
        text = console.printable(body if len(body) <= _MAX_TEXT else f"{body[:_MAX_TEXT]}...")
        # Escaped before wrapping, since an escape is longer than its character.
        text = text.encode(screen.encoding, "backslashreplace").decode(screen.encoding)
        lines = console.wrap(text, width=max(20, width - indent), max_lines=max_lines)
        row = console.text("")
        for label, style in labels:
            row.append(label, style)
        row.append(("\n" + " " * indent).join(lines))
        row.rstrip()
        screen.print(row, soft_wrap=True)
