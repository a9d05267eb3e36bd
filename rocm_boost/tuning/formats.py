"""The JSON form of results, and its migrations. `docs/store.md` describes it."""

from __future__ import annotations

import dataclasses
import functools
import json
import re
from collections.abc import Iterable
from typing import Any

from rocm_boost import documents
from rocm_boost.documents import BadDocument, field
from rocm_boost.tuning.results import OUTCOMES, Candidate, Key, Result, Saving, Sizes, Stack, Timing

FORMAT = 2
MAX_BYTES = 16 * 2**20
_TOO_LARGE = f"it is larger than {MAX_BYTES // 2**20} MiB"


def dumps(results: Iterable[Result]) -> str:
    """A whole file. Raises BadDocument for anything that `loads` would refuse."""
    entries = ",\n".join(map(_text, results))
    text = f'{{\n "format": {FORMAT},\n "results": [\n{entries}\n ]\n}}\n'
    if len(text) > MAX_BYTES:
        raise BadDocument(_TOO_LARGE)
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
        "work": result.work,
        "savings": [each._asdict() for each in result.savings],
    }


def loads(data: bytes, stack: Stack | None = None) -> list[Result]:
    """Read a file of any format so far, in any Unicode encoding, or raise BadDocument.

    With `stack`, the results of other stacks are passed over unread.
    """
    if len(data) > MAX_BYTES:
        raise BadDocument(_TOO_LARGE)
    document, version = documents.parse(data, FORMAT)
    _only(document, "format", "results")
    results, wanted = [], stack and dataclasses.asdict(stack)
    for number, entry in enumerate(field(document, "results", list), 1):
        try:
            if wanted is None or field(entry, "stack", dict) == wanted:
                results.append(_result(_from_format_1(entry) if version == 1 else entry))
        except BadDocument as error:
            raise BadDocument(f"result {number}: {error}") from None
    return results


def _from_format_1(entry: Any) -> dict[str, Any]:
    """Its trials had no seeded inputs and could not tell noise, so nothing in it is confirmed."""
    timings = field(entry, "timings", list)
    _only(
        entry, "stack", "site", "shape", "size", "choice", "timings", "example", "tuned", "seconds"
    )
    for timing in timings:
        _candidate(timing, "outcome", "ms")
    return {
        **entry,
        "timings": [{**timing, "confirmed": False} for timing in timings],
        "within_rule": re.search(r", within the \S+ rule\b", field(entry, "size", str)) is not None,
        "replayed": False,
        "part": 1,
        "noisy_races": 0,
        "unannounced": False,
        "smallest": {},
        "largest": {},
    }


_KEY_FIELDS = {"site": str, "shape": str, "size": str, "replayed": bool, "part": int}
_OPTIONAL: dict[str, Any] = {"work": None, "savings": []}
_PLAIN_FIELDS = {
    "example": str,
    "tuned": bool,
    "seconds": float,
    "within_rule": bool,
    "noisy_races": int,
    "unannounced": bool,
}


def _only(entry: dict[str, Any], *names: str) -> None:
    """Refuse what we do not know: writing the file again would lose it."""
    if unknown := sorted(set(entry) - set(names)):
        raise BadDocument(f"{unknown[0][:40]!r} is not a known field")


def _candidate(entry: object, *others: str) -> Candidate:
    parameters = field(entry, "parameters", dict)
    for name, value in parameters.items():
        field({"parameter": name}, "parameter", str)
        field(parameters, name, str if isinstance(value, str) else int)
    _only(entry, "patch", "parameters", *others)  # type: ignore[arg-type]
    return Candidate.of(field(entry, "patch", str), parameters)


def _timing(entry: object) -> Timing:
    outcome = field(entry, "outcome", str)
    if outcome not in OUTCOMES:
        raise BadDocument(f"{outcome!r} is not a known outcome")
    return Timing(
        _candidate(entry, "outcome", "ms", "confirmed"),
        outcome,
        field(entry, "ms", float, optional=True),
        field(entry, "confirmed", bool),
    )


def _sizes(entry: object, name: str) -> Sizes:
    sizes = field(entry, name, dict)
    return tuple((field({name: axis}, name, str), field(sizes, axis, int)) for axis in sizes)


def _savings(entry: dict[str, Any]) -> tuple[Saving, ...]:
    found = []
    for each in field(entry, "savings", list):
        found.append(Saving(field(each, "work", int), field(each, "ms", float, signed=True)))
        _only(each, *Saving._fields)
    return tuple(found)


def _stack(entry: dict[str, Any]) -> Stack:
    names = [each.name for each in dataclasses.fields(Stack)]
    _only(entry, *names)
    numbers, optional = ("compute_units", "kernels"), ("arch", "simulated_arch", "triton")
    return Stack(
        *(field(entry, n, int if n in numbers else str, optional=n in optional) for n in names)
    )


def _result(entry: Any) -> Result:
    stack = _stack(field(entry, "stack", dict))
    entry = _OPTIONAL | entry
    _only(
        entry, *Key._fields, *_PLAIN_FIELDS, "choice", "timings", "smallest", "largest", *_OPTIONAL
    )
    choice = field(entry, "choice", dict, optional=True)
    return Result(
        Key(stack, *(field(entry, name, kind) for name, kind in _KEY_FIELDS.items())),
        None if choice is None else _candidate(choice),
        tuple(_timing(timing) for timing in field(entry, "timings", list)),
        smallest=_sizes(entry, "smallest"),
        largest=_sizes(entry, "largest"),
        work=field(entry, "work", int, optional=True),
        savings=_savings(entry),
        **{name: field(entry, name, kind) for name, kind in _PLAIN_FIELDS.items()},
    )
