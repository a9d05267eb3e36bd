"""The `bench` document as a page of 80 columns."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from rocm_boost.bench import rows
from rocm_boost.console import WIDTH, wrap

Entry = Mapping[str, Any]

_COLUMNS = {"ms": 10, "spread": 8, "ratio": 8, "peak MiB": 10, "error": 9, "difference": 12}
_UNTIMED_COLUMNS = ("error", "difference")
_LABEL_WIDTH = WIDTH - sum(_COLUMNS.values())


def render(document: Entry) -> str:
    columns = _UNTIMED_COLUMNS if document["device"]["kind"] == "cpu" else tuple(_COLUMNS)
    lines = [*_heading(document)]
    for patch, group in itertools.groupby(document["results"], lambda entry: entry["patch"]):
        entries = list(group)
        has_figures = any(map(_has_figures, entries))
        lines += ["", _line(patch, {name: name for name in columns} if has_figures else {})]
        for entry in entries:
            lines += _example(entry, columns)
    return "\n".join([*lines, "", *_footing(document)])


def _heading(document: Entry) -> Iterator[str]:
    device, versions = document["device"], dict(document["versions"])
    simulated = device["simulated_arch"] and f"simulating {device['simulated_arch']}"
    yield ", ".join(filter(None, (device["name"], device["arch"], simulated)))
    system = [versions.pop("os"), versions.pop("platform")]
    # The wrapping must not part a name from its version.
    packages = [f"{name}\0{found}" for name, found in versions.items() if found]
    yield from (line.replace("\0", " ") for line in wrap(", ".join(system + packages)))
    if device["kind"] == "cpu":
        yield "No GPU: outputs are checked at small sizes, and no speed is claimed."
    elif device["kind"] != "amd":
        yield "This is not an AMD GPU, so these are not AMD figures."


def _example(entry: Entry, columns: tuple[str, ...]) -> Iterator[str]:
    if entry["example"]:
        default = f" (by default: {entry['default']})" if entry["default"] else ""
        yield from wrap(entry["example"] + default, "  ")
    if _has_figures(entry):
        both = {"ratio": _text(entry["ratio"], "{:.2f}x")}
        both["difference"] = _text(entry["difference"], "{:.1e}")
        for side, extra in (("stock", {}), ("boosted", both)):
            cells = _cells(entry[side]) | extra
            yield _line(f"    {side}", {name: cells.get(name, "") for name in columns})
    if entry["sdpa_ms"] and entry["ratio"]:
        name, ms = min(entry["sdpa_ms"].items(), key=lambda backend: backend[1])
        ratio = f"{ms / entry['boosted']['ms']:.2f}x"
        yield _line(f"    SDPA, {name}", {"ms": f"{ms:.3f}", "spread": "", "ratio": ratio})
    if entry["reason"]:
        outcome = entry["outcome"]
        prefix = "" if outcome == rows.OK else f"{outcome}: "
        yield from wrap(prefix + entry["reason"], "    " if entry["example"] else "  ")


def _has_figures(entry: Entry) -> bool:
    return entry["outcome"] in (rows.OK, rows.WRONG) or entry["boosted"]["ms"] is not None


def _cells(side: Entry) -> dict[str, str]:
    return {
        "ms": _text(side["ms"], "{:.3f}"),
        "spread": _text(side["spread"], "{:.1%}"),
        "peak MiB": _text(side["peak_mib"], "{:,.0f}"),
        "error": _text(side["error"], "{:.1e}"),
    }


def _footing(document: Entry) -> Iterator[str]:
    results = document["results"]
    if any(entry["ratio"] for entry in results):
        yield "ratio: how many times as fast the boosted call is; below 1 it is slower."
    if any(entry["sdpa_ms"] for entry in results):
        yield "SDPA: the stock call on torch's fastest backend, and the ratio against that."
    if any(map(_has_figures, results)):
        yield "error: the largest against float64. difference: the largest against stock."
    outcomes = [entry["outcome"] for entry in results]
    yield ", ".join(f"{outcomes.count(name)} {name}" for name in dict.fromkeys(outcomes))


def _text(number: float | None, form: str) -> str:
    return "-" if number is None else form.format(number)


def _line(label: str, cells: Mapping[str, str]) -> str:
    figures = "".join(text.rjust(_COLUMNS[name]) for name, text in cells.items())
    return (label.ljust(_LABEL_WIDTH) + figures).rstrip()
