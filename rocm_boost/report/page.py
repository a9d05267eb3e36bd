"""Lays a report out on one screen."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rocm_boost import console, registry
from rocm_boost.verdicts import PREDICTED

Report = Mapping[str, Any]
Row = tuple[Sequence[tuple[str, str]], str]
"""Padded labels, each with its style, and the text that wraps beside them."""

_BLANK: Row = ((), "")
_MAX_WIDTH = 100
_MAX_TEXT = 600  # A variable can hold anything.
_MAX_RESULTS = 3
_NAME_WIDTH, _STATE_WIDTH = 19, 12
_STYLES = {"on": "green", "upstream": "green", "trial": "cyan", "failed": "bold red"}
_HOOK = {
    "startup": "ran at start-up",
    "activated": "was installed by activate()",
    "deactivated": "is deactivated",
    "failed": "STOPPED AFTER AN ERROR",
    "missing": "DID NOT RUN",
}
_LIBRARIES = {"triton": "Triton", "aotriton": "AOTriton", "aiter": "aiter", "wrapt": "wrapt"}
_ATTENTION = {
    "passed": "attention check passed",
    "wrong": "WRONG ATTENTION",
    "failed": "FUSED ATTENTION FAILS",
}


def show(report: Report) -> None:
    screen = console.create()
    width = min(screen.width, _MAX_WIDTH)
    for labels, body in _rows(report):
        indent = sum(len(label) for label, _ in labels)
        text = console.printable(body if len(body) <= _MAX_TEXT else f"{body[:_MAX_TEXT]}...")
        # Escaped before wrapping, since an escape is longer than its character.
        text = text.encode(screen.encoding, "backslashreplace").decode(screen.encoding)
        lines = console.wrap(text, width=max(20, width - indent))
        row = console.text("")
        for label, style in labels:
            row.append(label, style)
        row.append(("\n" + " " * indent).join(lines))
        row.rstrip()
        screen.print(row, soft_wrap=True)


def _labelled(label: str, body: str, style: str = "bold") -> Row:
    return [(f"{label:<9} ", style)], body


def _rows(report: Report) -> Iterator[Row]:
    yield [(f"rocm-boost {report['version']}", "bold")], f": the hook {_HOOK[report['hook']]}"
    yield _BLANK
    yield from _software(report)
    yield from _gpus(report["gpus"])
    if variables := report["variables"]:
        listed = (f"{name}={value[:100]}" for name, value in variables.items())
        yield _labelled("Variables", " ".join(listed))
    yield from _measured(report["measured"])
    yield _BLANK
    yield from _patches(report)
    if report["advice"]:
        yield _BLANK
    for advice in report["advice"]:
        style = "bold yellow" if advice["level"] == "warning" else "bold cyan"
        yield _labelled(advice["level"].title(), f"{advice['cause']} {advice['remedy']}", style)


def _software(report: Report) -> Iterator[Row]:
    versions = report["versions"]
    yield _labelled("Python", f"{versions['python']} on {versions['os']}")
    torch = versions["torch"] or "not installed"
    yield _labelled("torch", f"{torch} ({versions['platform']})" if versions["platform"] else torch)
    libraries = (
        f"{name} {versions[key]}" if versions[key] else f"no {name}"
        for key, name in _LIBRARIES.items()
    )
    yield _labelled("Libraries", ", ".join(libraries))
    yield _labelled("Hosts", ", ".join(map(_host, report["hosts"])))


def _host(host: Report) -> str:
    name, version = host["name"], host["version"]
    if version is None:
        return f"no {name}"
    note = "" if host["tested"] else f" (tested: {' to '.join(registry.LIBRARIES[name])})"
    return f"{name} {version}{note}"


def _gpus(gpus: Sequence[Report]) -> Iterator[Row]:
    if not gpus:
        yield _labelled("GPU", "no AMD GPU")
    for body, alike in itertools.groupby(gpus, _gpu):
        indices = [str(gpu["index"]) for gpu in alike if gpu["index"] is not None]
        span = "-".join(dict.fromkeys(indices[:1] + indices[-1:]))
        yield _labelled(f"GPU {span}", body)


def _gpu(gpu: Report) -> str:
    card = "unknown architecture"
    if gpu["arch"]:
        card = f"{gpu['arch']} ({gpu['family'] or 'not in our table'})"
    if gpu["simulated"]:
        card += f", simulated on the {gpu['name']}"
    else:
        card += ", as the driver lists it" if gpu["source"] == "kfd" else f", {gpu['name']}"
    note = "UNUSABLE" if gpu["error"] else _ATTENTION.get(gpu["attention"])
    return f"{card}; {note}" if note else card


def _measured(measured: Report) -> Iterator[Row]:
    settled = [result for result in measured["results"] if result["choice"]]
    if not settled:
        yield _labelled(
            "Measured", "cannot be read or kept" if measured["error"] else "nothing yet"
        )
        return
    won = [result for result in settled if result["choice"] != "stock"]
    classes = f"{len(settled)} shape class{'' if len(settled) == 1 else 'es'}"
    yield _labelled("Measured", f"{classes}, {len(won)} boosted, in {measured['path']}")
    for result in sorted(won, key=lambda result: -(result["speedup"] or 0))[:_MAX_RESULTS]:
        gain = f"{result['speedup']:.2f}x" if result["speedup"] else "untimed"
        yield _labelled("", f"{gain}: {result['choice'].split()[0]} at {result['site']}")


def _patches(report: Report) -> Iterator[Row]:
    def row(name: str, state: str, reason: str, style: str = "") -> Row:
        labels = [
            (f"{name:<{_NAME_WIDTH - 1}} ", style),
            (f"{state:<{_STATE_WIDTH}}", style or _STYLES.get(state, "dim")),
        ]
        # Spelled out on every line, it would push most of them over the edge.
        return labels, reason.replace(PREDICTED, " *")

    yield row("Patch", "State", "Reason", "bold")
    hosts = {host["name"] for host in report["hosts"] if host["version"]}
    hosts |= {"torch"} if report["versions"]["torch"] else set()
    for patch in report["patches"]:
        yield row(patch["name"], patch["state"], patch["reason"])
        for site in patch["sites"]:
            is_notable = site["state"] in ("upstream", "failed", "unsupported")
            is_present = site["name"].partition(".")[0] in hosts
            if is_notable and is_present and site["state"] != patch["state"]:
                yield row("", site["state"], f"at {site['name']}")
    yield _BLANK
    if any(patch["reason"].endswith(PREDICTED) for patch in report["patches"]):
        yield (), "* predicted from the installed files; --json lists every site"
    yield (), "Kill switch: ROCM_BOOST_DISABLE=<patch or site>, several with commas, or all"
