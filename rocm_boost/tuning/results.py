"""What a trial finds out, and its JSON form. `docs/trial.md` describes the format."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import re
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rocm_boost import installed
from rocm_boost.hardware.devices import Device
from rocm_boost.ops.tiles import KERNEL_VERSION
from rocm_boost.settings import Value

FORMAT = 1
MAX_BYTES = 16 * 2**20
_TOO_LARGE = f"it is larger than {MAX_BYTES // 2**20} MiB"

TIMED = "timed"
UNTIMED = "untimed"
SKIPPED = "skipped"
RUNNING = "running"
WRONG = "wrong"
FAILED = "failed"
CRASHED = "crashed"
DROPPED = frozenset({WRONG, FAILED, CRASHED})
"""Outcomes after which a candidate never runs again."""
_OUTCOMES = DROPPED | {TIMED, UNTIMED, SKIPPED, RUNNING}


class BadResults(ValueError):
    """A file that does not hold results of a format that we know."""


class Candidate(NamedTuple):
    """A patch with its parameters, or the stock call."""

    patch: str
    parameters: tuple[tuple[str, Value], ...] = ()

    @classmethod
    def of(cls, patch: str, parameters: Mapping[str, Value]) -> Candidate:
        return cls(patch, tuple(sorted(parameters.items())))

    def __str__(self) -> str:
        values = ", ".join(f"{name}={value}" for name, value in self.parameters)
        return f"{self.patch} ({values})" if values else self.patch


STOCK = Candidate("stock")
"""The call as it runs without a speed-up. Under a repair, that is the written-out form."""


@dataclass(frozen=True)
class Stack:
    """The card and software that a result holds for."""

    gpu: str
    arch: str | None
    compute_units: int
    simulated_arch: str | None
    platform: str
    torch: str
    triton: str | None
    host: str
    kernels: int

    @classmethod
    def of(cls, device: Device, host: str) -> Stack:
        """`host` is a name with its release, as in `diffusers 0.43.0`."""
        build = installed.torch_build() or installed.TorchBuild("none")
        return cls(
            device.name,
            device.real_arch,
            device.compute_units,
            device.simulated_arch,
            build.platform,
            build.version,
            installed.version("triton"),
            host,
            KERNEL_VERSION,
        )


class Key(NamedTuple):
    stack: Stack
    site: str
    shape: str
    size: str

    def within_rule_of(self, patch: str) -> Key:
        """A class of their own for calls that a rule covers: a "no" elsewhere must not end it."""
        return self._replace(size=f"{self.size}, within the {patch} rule")

    @property
    def is_within_a_rule(self) -> bool:
        """Format 1 has no field for this, so it is read back from `size`."""
        return re.search(r", within the \S+ rule\b", self.size) is not None


@dataclass(frozen=True)
class Timing:
    candidate: Candidate
    outcome: str
    ms: float | None = None


@dataclass(frozen=True)
class Result:
    key: Key
    choice: Candidate | None = None
    """None until a trial has run to its end."""
    timings: tuple[Timing, ...] = ()
    example: str = ""
    """The exact sizes that were timed."""
    tuned: bool = False
    seconds: float = 0.0

    @property
    def dropped(self) -> dict[Candidate, Timing]:
        return {timing.candidate: timing for timing in self.timings if timing.outcome in DROPPED}

    @property
    def running(self) -> list[Candidate]:
        """The attempts on record: a trial is at them now, or its process has died."""
        return [timing.candidate for timing in self.timings if timing.outcome == RUNNING]

    def ms(self, candidate: Candidate | None) -> float | None:
        return next((timing.ms for timing in self.timings if timing.candidate == candidate), None)

    def noting(self, *timings: Timing) -> Result:
        """This result, with these timings in place of any for the same candidates."""
        merged = {timing.candidate: timing for timing in (*self.timings, *timings)}
        return dataclasses.replace(self, timings=tuple(merged.values()))


def dumps(results: Iterable[Result]) -> str:
    """A whole file. Raises BadResults for anything that `loads` would refuse."""
    entries = ",\n".join(map(_text, results))
    text = f'{{\n "format": {FORMAT},\n "results": [\n{entries}\n ]\n}}\n'
    if len(text) > MAX_BYTES:
        raise BadResults(_TOO_LARGE)
    return text


@functools.cache  # A trial writes the file several times, and changes one result of hundreds.
def _text(result: Result) -> str:
    entry = to_json(result)
    _result(entry)
    return textwrap.indent(json.dumps(entry, indent=1), "  ")


def to_json(result: Result) -> dict[str, Any]:
    def named(candidate: Candidate) -> dict[str, Any]:
        return {"patch": candidate.patch, "parameters": dict(candidate.parameters)}

    return {
        **result.key._asdict(),
        "stack": dataclasses.asdict(result.key.stack),
        "choice": result.choice and named(result.choice),
        "timings": [
            {**named(t.candidate), "outcome": t.outcome, "ms": t.ms} for t in result.timings
        ],
        "example": result.example,
        "tuned": result.tuned,
        "seconds": result.seconds,
    }


def loads(data: bytes) -> list[Result]:
    """Read a whole file, in any Unicode encoding, or raise BadResults with the cause."""
    if len(data) > MAX_BYTES:
        raise BadResults(_TOO_LARGE)
    try:
        document = json.loads(data)  # It detects UTF-8, UTF-16 and byte-order marks.
    except RecursionError:
        raise BadResults("it is nested too deeply") from None
    except ValueError as error:
        raise BadResults(f"it is not JSON ({error})") from None
    version = _field(document, "format", int)
    if version != FORMAT:
        newer = "; a newer rocm-boost wrote it" if version > FORMAT else ""
        raise BadResults(f"it has format {version}, and this release reads {FORMAT}{newer}")
    _only(document, "format", "results")
    results = []
    for number, entry in enumerate(_field(document, "results", list), 1):
        try:
            results.append(_result(entry))
        except BadResults as error:
            raise BadResults(f"result {number}: {error}") from None
    return results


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
    if outcome not in _OUTCOMES:
        raise BadResults(f"{outcome!r} is not a known outcome")
    return Timing(
        _candidate(entry, "outcome", "ms"), outcome, _field(entry, "ms", float, optional=True)
    )


def _stack(entry: dict[str, Any]) -> Stack:
    names = [field.name for field in dataclasses.fields(Stack)]
    _only(entry, *names)
    numbers, optional = ("compute_units", "kernels"), ("arch", "simulated_arch", "triton")
    return Stack(
        *(_field(entry, n, int if n in numbers else str, optional=n in optional) for n in names)
    )


def _result(entry: Any) -> Result:
    stack = _stack(_field(entry, "stack", dict))
    _only(entry, *Key._fields, "choice", "timings", "example", "tuned", "seconds")
    choice = _field(entry, "choice", dict, optional=True)
    return Result(
        Key(stack, *(_field(entry, name, str) for name in ("site", "shape", "size"))),
        None if choice is None else _candidate(choice),
        tuple(_timing(timing) for timing in _field(entry, "timings", list)),
        _field(entry, "example", str),
        _field(entry, "tuned", bool),
        _field(entry, "seconds", float),
    )
