"""The page's rows on the GPUs and the software."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from rocm_boost import registry
from rocm_boost.report.page.rows import Report, Row, labelled

_LIBRARIES = {"triton": "Triton", "aotriton": "AOTriton", "aiter": "aiter", "wrapt": "wrapt"}
_ATTENTION = {
    "passed": "attention check passed",
    "wrong": "WRONG ATTENTION",
    "failed": "FUSED ATTENTION FAILS",
}


def rows(report: Report, *, in_full: bool) -> Iterator[Row]:
    yield from _gpus(report["gpus"])
    yield from _software(report, in_full)
    if variables := report["variables"]:
        listed = (f"{name}={value[:100]}" for name, value in variables.items())
        yield labelled("Variables", " ".join(listed))


def _software(report: Report, in_full: bool) -> Iterator[Row]:
    versions = report["versions"]
    torch = versions["torch"] or "not installed"
    torch += f" ({versions['platform']})" if versions["platform"] else ""
    libraries = {
        key: f"{name} {versions[key]}" if versions[key] else f"no {name}"
        for key, name in _LIBRARIES.items()
    }
    if in_full:
        yield labelled("Python", f"{versions['python']} on {versions['os']}")
        yield labelled("torch", torch)
        yield labelled("Libraries", ", ".join(libraries.values()))
    else:
        yield labelled("torch", f"{torch}, {libraries['triton']}, Python {versions['python']}")
    yield labelled("Hosts", ", ".join(map(_host, report["hosts"])))


def _host(host: Report) -> str:
    name, version = host["name"], host["version"]
    if version is None:
        return f"no {name}"
    note = "" if host["tested"] else f" (tested: {' to '.join(registry.LIBRARIES[name])})"
    return f"{name} {version}{note}"


def _gpus(gpus: Sequence[Report]) -> Iterator[Row]:
    if not gpus:
        yield labelled("GPU", "no AMD GPU")
    for body, alike in itertools.groupby(gpus, _gpu):
        indices = [str(gpu["index"]) for gpu in alike if gpu["index"] is not None]
        span = "-".join(dict.fromkeys(indices[:1] + indices[-1:]))
        yield labelled(f"GPU {span}", body)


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
