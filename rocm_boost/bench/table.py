"""The `bench` document of a GPU, as a page of 80 columns."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from rocm_boost.bench import rows
from rocm_boost.console import WIDTH, wrap

Entry = Mapping[str, Any]

_COLUMNS = {"ms": 10, "spread": 8, "ratio": 8, "peak MiB": 10, "error": 9, "difference": 12}
_LABEL_WIDTH = WIDTH - sum(_COLUMNS.values())
NOT_AMD = "This is not an AMD GPU, so these are not AMD figures."


def render(document: Entry) -> str:
    lines = [*_heading(document)]
    for patch, group in itertools.groupby(document["results"], lambda entry: entry["patch"]):
        entries = list(group)
        has_figures = any(map(_has_figures, entries))
        lines += ["", _line(patch, {name: name for name in _COLUMNS} if has_figures else {})]
        for entry in entries:
            lines += _example(entry)
    return "\n".join([*lines, "", *_footing(document)])


def card(device: Entry) -> str:
    simulated = device["simulated_arch"] and f"simulating {device['simulated_arch']}"
    return ", ".join(filter(None, (device["name"], device["arch"], simulated)))


def _heading(document: Entry) -> Iterator[str]:
    device, versions = document["device"], dict(document["versions"])
    yield card(device)
    system = [versions.pop("os"), versions.pop("platform")]
    # The wrapping must not part a name from its version.
    packages = [f"{name}\0{found}" for name, found in versions.items() if found]
    yield from (line.replace("\0", " ") for line in wrap(", ".join(system + packages)))
    if device["kind"] != "amd":
        yield NOT_AMD


def _example(entry: Entry) -> Iterator[str]:
    if entry["example"]:
        default = f" (by default: {entry['default']})" if entry["default"] else ""
        yield from wrap(entry["example"] + default, "  ")
    if _has_figures(entry):
        both = {"ratio": text(entry["ratio"], "{:.2f}x")}
        both["difference"] = text(entry["difference"], "{:.1e}")
        for side, extra in (("stock", {}), ("boosted", both)):
            cells = _cells(entry[side]) | extra
            yield _line(f"    {side}", {name: cells.get(name, "") for name in _COLUMNS})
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
        "ms": text(side["ms"], "{:.3f}"),
        "spread": text(side["spread"], "{:.1%}"),
        "peak MiB": text(side["peak_mib"], "{:,.0f}"),
        "error": text(side["error"], "{:.1e}"),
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


def text(number: float | None, form: str) -> str:
    return "-" if number is None else form.format(number)


def _line(label: str, cells: Mapping[str, str]) -> str:
    figures = "".join(cell.rjust(_COLUMNS[name]) for name, cell in cells.items())
    return (label.ljust(_LABEL_WIDTH) + figures).rstrip()
