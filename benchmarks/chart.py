"""Draws the ratios in `rocm-boost bench --json` files as one bar chart.

python benchmarks/chart.py bench.json [more.json ...]
"""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Callable, Iterator
from html import escape
from pathlib import Path
from typing import Any

from rocm_boost.patches import PATCHES

Entry = dict[str, Any]
Machines = dict[tuple[str, str], dict[str, dict[str, Entry]]]
"""By the two lines that name a machine, then by patch, then by example."""

OUTPUT = Path(__file__).resolve().parents[1] / "docs" / "performance.svg"
WIDTH, MARGIN, ROW = 860, 24, 19
LEFT, RIGHT = 375, 690  # Bars end between these, and their figures beyond.
INK, FAINT, GRID, GAIN, LOSS = "#1f2328", "#59636e", "#e3e6ea", "#1f6fb5", "#c8561b"
FONT = 'font-family="Helvetica, Arial, sans-serif" font-size="13"'
REPAIRS = {patch.name for patch in PATCHES if patch.repair}


def read(paths: list[Path]) -> Machines:
    machines: Machines = {}
    for path in paths:
        try:
            document = json.loads(path.read_bytes())
            if "models" in document:
                raise SystemExit(f"{path} is from `bench --models`, which has no chart")
            timed = [entry for entry in document["results"] if entry["ratio"]]
            name = machine_name(document)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SystemExit(f"{path} is not from `rocm-boost bench --json`: {error!r}") from None
        if not timed:
            raise SystemExit(f"{path} holds no timings")
        for entry in timed:
            machines.setdefault(name, {}).setdefault(entry["patch"], {})[entry["example"]] = entry
    return machines


def machine_name(document: Entry) -> tuple[str, str]:
    device, versions = document["device"], document["versions"]
    card = device["arch"] if device["kind"] == "amd" else "not an AMD GPU"
    named = {"torch": "torch", "triton": "Triton", "vllm": "vLLM", "diffusers": "Diffusers"}
    software = [f"{title} {versions[key]}" for key, title in named.items() if versions[key]]
    if device["simulated_arch"]:
        software.append(f"treated as {device['simulated_arch']}")
    return f"{device['name']} ({card})", ", ".join([versions["platform"], *software])


def text(x: float, y: float, words: str, fill: str = INK, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{fill}" {more}>{escape(words)}</text>'


def bar(entry: Entry, y: float, x_of: Callable[[float], float]) -> Iterator[str]:
    ratio = entry["ratio"]
    start, end = sorted((x_of(1), x_of(ratio)))
    yield text(MARGIN + 12, y, entry["example"])
    size = f'width="{max(end - start, 1):.1f}" height="13"'
    yield f'<rect x="{start:.1f}" y="{y - 11}" {size} fill="{GAIN if ratio >= 1 else LOSS}"/>'
    if ratio >= 1:
        yield text(end + 5, y, f"{ratio:.2f}x")
    else:
        yield text(start - 5, y, f"{ratio:.2f}x", more='text-anchor="end"')
    if entry["sdpa_ms"]:
        against = min(entry["sdpa_ms"].values()) / entry["boosted"]["ms"]
        yield text(WIDTH - MARGIN, y, f"{against:.2f}x", FAINT, 'text-anchor="end"')


def draw(machines: Machines) -> str:
    entries = [e for patches in machines.values() for p in patches.values() for e in p.values()]
    # A logarithmic scale gives half the speed and twice the speed equal bars.
    powers = [math.log2(entry["ratio"]) for entry in entries]
    low, high = min(-0.25, *powers), max(1, *powers)

    def x_of(ratio: float) -> float:
        return LEFT + (RIGHT - LEFT) * (math.log2(ratio) - low) / (high - low)

    title = "Speed with each patch, against the stock call"
    marks = [text(MARGIN, 36, title, more='font-size="18" font-weight="600"')]
    lines, y = [], 40
    for (card, software), patches in machines.items():
        marks.append(text(MARGIN, y + 24, card, more='font-size="15" font-weight="600"'))
        marks.append(text(MARGIN, y + 42, software, FAINT))
        y = top = y + 68
        if any(entry["sdpa_ms"] for patch in patches.values() for entry in patch.values()):
            for step, words in enumerate(("against torch's", "fastest SDPA")):
                marks.append(text(WIDTH - MARGIN, y + 15 * step, words, FAINT, 'text-anchor="end"'))
        for patch, examples in patches.items():
            y += ROW + 5
            kind = " (a repair, not a speed-up)" if patch in REPAIRS else ""
            marks.append(text(MARGIN, y, patch + kind, more='font-weight="600"'))
            for entry in examples.values():
                y += ROW
                marks += bar(entry, y, x_of)
        y += 10
        for power in range(math.ceil(low), math.floor(high) + 1):
            x, label = x_of(2**power), f"{2**power}x" if power >= 0 else f"1/{2**-power}"
            marks.append(text(x, top, label, FAINT if power else INK, 'text-anchor="middle"'))
            line = f'<path d="M{x:.1f} {top + 6}V{y}" stroke="{GRID if power else INK}"/>'
            (lines if power else marks).append(line)
    marks.append(text(MARGIN, y + 22, "Left of the 1x line is slower. Logarithmic scale.", FAINT))
    height = y + 40
    size = f'viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" height="{height}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {FONT}>',
            f"<title>{title}</title>",
            # Its own background keeps it legible whatever the page's.
            f'<rect width="{WIDTH}" height="{height}" rx="8" fill="#fff"/>',
            *lines,
            *marks,
            "</svg>\n",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--output", type=Path, default=OUTPUT, help="default: docs/performance.svg")
    options = parser.parse_args()
    options.output.write_text(draw(read(options.files)), encoding="utf-8")


if __name__ == "__main__":
    main()
