"""The `bench --models` document on one screen of 80 by 24."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rocm_boost.bench import rows, table
from rocm_boost.bench.models.catalog import MISSING
from rocm_boost.bench.models.results import BOOSTED, INCOMPLETE, STOCK
from rocm_boost.console import WIDTH, printable

Entry = Mapping[str, Any]

HEIGHT = 23
"""The prompt takes the last line."""
_TIMES = "{:<26}{:>10}{:>10}{:>8}{:>15}{:>10}"
_FIRST_RUNS = "{:<11}{:>7}{:>9}{:>8}  {}"
_NOISY = 0.1
_OUT_OF_TIME = re.compile(r"did not [a-z ]+ in \d+ s|no time")


def render(document: Entry) -> str:
    models = document["models"]
    header = _TIMES.format("", "Stock", "Boosted", "Ratio", "Peak GiB", "Differs")
    is_timed = any(_is_timed(row) for model in models for row in model["rows"])
    parts = [
        list(_heading(document)),
        [header] * is_timed + [line for model in models for line in _times(model)],
        list(_first_runs(models)),
        list(_footing(document)),
    ]
    lines = "\n\n".join("\n".join(map(_clipped, part)) for part in parts if part).splitlines()
    while len(lines) > HEIGHT and "" in lines:
        lines.remove("")
    return "\n".join(lines[:HEIGHT])


def _heading(document: Entry) -> Iterator[str]:
    device, versions = document["device"], document["versions"]
    yield f"{table.card(device)}; {document['size']} size"
    names = ("rocm_boost", "torch", "diffusers", "vllm")
    yield ", ".join(f"{name} {versions[name]}" for name in names if versions[name])
    if device["kind"] != "amd":
        yield table.NOT_AMD
    variables = document["command"].partition("rocm-boost bench")[0].split()
    if changes := [word for word in variables if not word.startswith("ROCM_BOOST_ARCH=")]:
        yield f"Not the default install: {' '.join(changes)}"


def _times(model: Entry) -> Iterator[str]:
    """Rows that share their fate share one line about it."""
    for remark, group in itertools.groupby(model["rows"], _remark):
        found = list(group)
        if any(map(_is_timed, found)):
            yield from map(_figures, found)
            if remark:
                yield f"  {remark}"
        else:
            is_whole = len(found) == len(model["rows"])
            yield f"{model['title'] if is_whole else found[0]['work'].partition(':')[0]}: {remark}"


def _is_timed(row: Entry) -> bool:
    return bool(row[STOCK]["ms"] or row[BOOSTED]["ms"])


def _remark(row: Entry) -> str:
    prefix = "" if row["outcome"] in (rows.OK, INCOMPLETE) else f"{row['outcome']}: "
    return prefix + (row["reason"] or "")


def _figures(row: Entry) -> str:
    sides = row[STOCK], row[BOOSTED]
    peaks = [table.text(side["peak_mib"] and side["peak_mib"] / 1024, "{:.1f}") for side in sides]
    ratio = table.text(row["ratio"], "~{:.2f}x" if _is_rough(row) else "{:.2f}x")
    times = (_duration(side["ms"]) for side in sides)
    difference = table.text(row["difference"], "{:.1%}")
    return _TIMES.format(row["work"], *times, ratio, " -> ".join(peaks), difference)


def _is_rough(row: Entry) -> bool:
    spreads = [row[side]["spread"] for side in (STOCK, BOOSTED)]
    return bool(row["ratio"]) and any(spread is None or spread > _NOISY for spread in spreads)


def _duration(ms: float | None) -> str:
    if ms is None:
        return "-"
    number, unit = (ms, "ms") if ms < 1000 else (ms / 1000, "s")
    return f"{number:.{2 if number < 10 else 1 if number < 100 else 0}f} {unit}"


def _first_runs(models: Sequence[Entry]) -> Iterator[str]:
    started = [model for model in models if model["patches"] is not None]
    if started:
        yield _FIRST_RUNS.format(
            "First run", "Stock", "Boosted", "Trials", "Patches that took calls"
        )
    for model in started:
        seconds = (*model["first_run_seconds"].values(), model["trial_seconds"])
        cells = (model["title"], *(table.text(each, "{:.1f} s") for each in seconds))
        names = sorted(model["patches"], key=model["patches"].get, reverse=True)
        lines = (
            _FIRST_RUNS.format(*cells, _listed(names, shown)) for shown in range(len(names), -1, -1)
        )
        yield next((line for line in lines if len(line) <= WIDTH), "")


def _listed(names: Sequence[str], shown: int) -> str:
    hidden = [f"+{len(names) - shown}"] if shown < len(names) else []
    return ", ".join([*names[:shown], *hidden]) or "none"


def _footing(document: Entry) -> Iterator[str]:
    """What matters most comes first, since a full screen loses its last lines."""
    models = document["models"]
    found = [row for model in models for row in model["rows"]]
    outcomes = {row["outcome"] for row in found}
    if outcomes & {rows.WRONG, rows.FAILED}:
        yield "Please report this, with the output of `rocm-boost bench --models --json`."
    if any(row["ratio"] for row in found):
        rough = " ~: noisy, or one sample." if any(map(_is_rough, found)) else ""
        yield f"Random weights. A ratio below 1 is a loss.{rough}"
    tried = [m for m in models if any(row["outcome"] != rows.SKIPPED for row in m["rows"])]
    late = [m["model"] for m in tried if any(map(_ran_out_of_time, m["rows"]))]
    if late and len(tried) > 1:
        yield f"Time ran out. Give one model all of it: `rocm-boost bench --models {late[0]}`."
    reasons = {row["reason"] for row in found}
    if MISSING["diffusers"] in reasons:
        yield "FLUX and Wan need `pip install diffusers gguf`, which leaves torch as it is."
    elif MISSING["gguf"] in reasons:
        yield "FLUX Q4_K needs `pip install gguf`."
    if variables := sorted({name for model in models for name in model["variables"]}):
        yield f"Also on for the boosted runs: {', '.join(variables)}."


def _ran_out_of_time(row: Entry) -> bool:
    return row["outcome"] == INCOMPLETE and bool(_OUT_OF_TIME.search(row["reason"]))


def _clipped(line: str) -> str:
    line = printable(line).replace("\n", " ").rstrip()
    return line if len(line) <= WIDTH else f"{line[: WIDTH - 3]}..."
