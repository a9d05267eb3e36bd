"""The JSON form of results, and its migrations. `docs/store.md` describes it."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import re
from collections.abc import Iterable
from typing import Any

from rocm_boost.tuning.results import OUTCOMES, Candidate, Key, Result, Sizes, Stack, Timing

FORMAT = 2
MAX_BYTES = 16 * 2**20
_TOO_LARGE = f"it is larger than {MAX_BYTES // 2**20} MiB"


class BadResults(ValueError):
    """A file that does not hold results of a format that we know."""


def dumps(results: Iterable[Result]) -> str:
    """A whole file. Raises BadResults for anything that `loads` would refuse."""
    entries = ",\n".join(map(_text, results))
    text = f'{{\n "format": {FORMAT},\n "results": [\n{entries}\n ]\n}}\n'
    if len(text) > MAX_BYTES:
        raise BadResults(_TOO_LARGE)
    return text


@functools.cache  # A trial writes the file twice, and changes one result of hundreds.
def _text(result: Result) -> str:
    entry = to_json(result)
    _result(entry)
    return f"  {json.dumps(entry)}"


def to_json(result: Result) -> dict[str, Any]:
    def named(candidate: Candidate) -> dict[str, Any]:
        return {"patch": candidate.patch, "parameters": dict(candidate.parameters)}

    return {
        **result.key._asdict(),
        "stack": dataclasses.asdict(result.key.stack),
        "choice": result.choice and named(result.choice),
        "timings": [
            {**named(t.candidate), "outcome": t.outcome, "ms": t.ms, "confirmed": t.confirmed}
            for t in result.timings
        ],
        **{name: getattr(result, name) for name in _PLAIN_FIELDS},
        "smallest": dict(result.smallest),
        "largest": dict(result.largest),
        **({"work": result.work} if result.work else {}),
    }


def loads(data: bytes, stack: Stack | None = None) -> list[Result]:
    """Read a file of any format so far, in any Unicode encoding, or raise BadResults.

    With `stack`, the results of other stacks are passed over unread.
    """
    if len(data) > MAX_BYTES:
        raise BadResults(_TOO_LARGE)
    try:
        document = json.loads(data)  # It detects UTF-8, UTF-16 and byte-order marks.
    except RecursionError:
        raise BadResults("it is nested too deeply") from None
    except ValueError as error:
        raise BadResults(f"it is not JSON ({error})") from None
    version = _field(document, "format", int)
    if not 1 <= version <= FORMAT:
        newer = "; a newer rocm-boost wrote it" if version > FORMAT else ""
        raise BadResults(f"it has format {version}, and this release reads 1 to {FORMAT}{newer}")
    _only(document, "format", "results")
    results, wanted = [], stack and dataclasses.asdict(stack)
    for number, entry in enumerate(_field(document, "results", list), 1):
        try:
            if wanted is None or _field(entry, "stack", dict) == wanted:
                results.append(_result(_from_format_1(entry) if version == 1 else entry))
        except BadResults as error:
            raise BadResults(f"result {number}: {error}") from None
    return results


def _from_format_1(entry: Any) -> dict[str, Any]:
    """Its trials had no seeded inputs and could not tell noise, so nothing in it is confirmed."""
    timings = _field(entry, "timings", list)
    _only(
        entry, "stack", "site", "shape", "size", "choice", "timings", "example", "tuned", "seconds"
    )
    for timing in timings:
        _candidate(timing, "outcome", "ms")
    return {
        **entry,
        "timings": [{**timing, "confirmed": False} for timing in timings],
        "within_rule": re.search(r", within the \S+ rule\b", _field(entry, "size", str))
        is not None,
        "replayed": False,
        "part": 1,
        "noisy_races": 0,
        "unannounced": False,
        "smallest": {},
        "largest": {},
    }


_KEY_FIELDS = {"site": str, "shape": str, "size": str, "replayed": bool, "part": int}
_PLAIN_FIELDS = {
    "example": str,
    "tuned": bool,
    "seconds": float,
    "within_rule": bool,
    "noisy_races": int,
    "unannounced": bool,
}
_KINDS = {int: "whole number", float: "number", str: "text", list: "list", dict: "object"}


def _field(entry: object, name: str, kind: type, *, optional: bool = False) -> Any:
    if not isinstance(entry, dict) or name not in entry:
        raise BadResults(f"{name!r} is missing")
    value = entry[name]
    if value is None and optional:
        return None
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise BadResults(f"{name!r} is not a {_KINDS.get(kind, 'boolean')}")
    if kind in (int, float) and not (0 <= value < 2**63 and math.isfinite(value)):
        raise BadResults(f"{name!r} is out of range")
    # These texts reach terminals and logs.
    if kind is str and not (len(value) <= 1000 and value.isprintable()):
        raise BadResults(f"{name!r} is not a short line of text")
    return value


def _only(entry: dict[str, Any], *names: str) -> None:
    """Refuse what we do not know: writing the file again would lose it."""
    if unknown := sorted(set(entry) - set(names)):
        raise BadResults(f"{unknown[0][:40]!r} is not a known field")


def _candidate(entry: object, *others: str) -> Candidate:
    parameters = _field(entry, "parameters", dict)
    for name, value in parameters.items():
        _field({"parameter": name}, "parameter", str)
        _field(parameters, name, str if isinstance(value, str) else int)
    _only(entry, "patch", "parameters", *others)  # type: ignore[arg-type]
    return Candidate.of(_field(entry, "patch", str), parameters)


def _timing(entry: object) -> Timing:
    outcome = _field(entry, "outcome", str)
    if outcome not in OUTCOMES:
        raise BadResults(f"{outcome!r} is not a known outcome")
    return Timing(
        _candidate(entry, "outcome", "ms", "confirmed"),
        outcome,
        _field(entry, "ms", float, optional=True),
        _field(entry, "confirmed", bool),
    )


def _sizes(entry: object, name: str) -> Sizes:
    sizes = _field(entry, name, dict)
    return tuple((_field({name: axis}, name, str), _field(sizes, axis, int)) for axis in sizes)


def _stack(entry: dict[str, Any]) -> Stack:
    names = [field.name for field in dataclasses.fields(Stack)]
    _only(entry, *names)
    numbers, optional = ("compute_units", "kernels"), ("arch", "simulated_arch", "triton")
    return Stack(
        *(_field(entry, n, int if n in numbers else str, optional=n in optional) for n in names)
    )


def _result(entry: Any) -> Result:
    stack = _stack(_field(entry, "stack", dict))
    _only(entry, *Key._fields, *_PLAIN_FIELDS, "choice", "timings", "smallest", "largest", "work")
    choice = _field(entry, "choice", dict, optional=True)
    return Result(
        Key(stack, *(_field(entry, name, kind) for name, kind in _KEY_FIELDS.items())),
        None if choice is None else _candidate(choice),
        tuple(_timing(timing) for timing in _field(entry, "timings", list)),
        smallest=_sizes(entry, "smallest"),
        largest=_sizes(entry, "largest"),
        work=_field(entry, "work", float) if "work" in entry else 0,
        **{name: _field(entry, name, kind) for name, kind in _PLAIN_FIELDS.items()},
    )
