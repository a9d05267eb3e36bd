"""Shows pictures side by side, in a terminal or in a PNG."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont
from rich.color import Color
from rich.console import Console
from rich.style import Style
from rich.table import Table
from rich.text import Text

COLUMNS, GAP = 36, 4
SHADES = "  .:-=+*#%@"
ZOOM, MARGIN, LINE = 7, 24, 30


class Panel(NamedTuple):
    title: str
    picture: Image.Image
    caption: str


def show(console: Console, panels: Sequence[Panel]) -> None:
    columns = max(min(COLUMNS, (console.width + GAP) // len(panels) - GAP), 3)
    has_colour = console.color_system and not (console.no_color or console.options.ascii_only)
    draw = _in_colour if has_colour else _in_letters
    table = Table.grid(padding=(0, GAP))
    table.add_row(*(Text(panel.title, "bold") for panel in panels))
    table.add_row(*(Text("\n").join(draw(panel.picture, columns)) for panel in panels))
    table.add_row(*(Text(panel.caption) for panel in panels))
    console.print(table)


def _rows(picture: Image.Image, columns: int) -> int:
    """A character is twice as tall as it is wide."""
    return columns * picture.height // picture.width // 2


def _in_colour(picture: Image.Image, columns: int) -> list[Text]:
    """Two pixels to a character: its upper half, and its background."""
    rows = _rows(picture, columns)
    small = picture.resize((columns, 2 * rows), Image.Resampling.NEAREST)

    def cell(x: int, row: int) -> tuple[str, Style]:
        upper, lower = (Color.from_rgb(*small.getpixel((x, 2 * row + y))) for y in (0, 1))
        return "\N{UPPER HALF BLOCK}", Style(color=upper, bgcolor=lower)

    return [Text.assemble(*(cell(x, row) for x in range(columns))) for row in range(rows)]


def _in_letters(picture: Image.Image, columns: int) -> list[Text]:
    rows = _rows(picture, columns)
    small = picture.convert("L").resize((columns, rows), Image.Resampling.NEAREST)
    letters = "".join(SHADES[level * len(SHADES) // 256] for level in small.tobytes())
    return [Text(letters[row * columns : (row + 1) * columns]) for row in range(rows)]


def save(path: Path, heading: str, panels: Sequence[Panel], note: str) -> None:
    width, height = (side * ZOOM for side in panels[0].picture.size)
    top = MARGIN + 3 * LINE
    bottom = top + height + 2 * LINE
    size = (MARGIN + len(panels) * (width + MARGIN), bottom + (note.count("\n") + 2) * LINE)
    sheet = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(sheet)
    large, medium, small = map(ImageFont.load_default, (28, 22, 17))
    pen.text((MARGIN, MARGIN), heading, "#b3261e", large)
    for number, panel in enumerate(panels):
        left = MARGIN + number * (width + MARGIN)
        pen.text((left, top - LINE - 4), panel.title, "black", medium)
        sheet.paste(panel.picture.resize((width, height), Image.Resampling.NEAREST), (left, top))
        pen.text((left, top + height + 8), panel.caption, "black", medium)
    pen.multiline_text((MARGIN, bottom), note, "#444444", small, spacing=10)
    sheet.save(path, "PNG")
