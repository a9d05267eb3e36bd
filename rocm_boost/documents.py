"""Reads our JSON files, which a person, a crash or a later release may have changed."""

from __future__ import annotations

import json
import math
from typing import Any

_KINDS = {int: "whole number", float: "number", str: "text", list: "list", dict: "object"}


class BadDocument(ValueError):
    """A file of no format that we know. The message says what is wrong with it."""


def parse(data: bytes, newest_format: int) -> tuple[dict[str, Any], int]:
    """A file in any Unicode encoding, and the version of its format."""
    try:
        document = json.loads(data)  # It detects UTF-8, UTF-16 and byte-order marks.
    except RecursionError:
        raise BadDocument("it is nested too deeply") from None
    except ValueError as error:
        raise BadDocument(f"it is not JSON ({error})") from None
    version = field(document, "format", int)
    if not 1 <= version <= newest_format:
        known = f"1 to {newest_format}" if newest_format > 1 else "1"
        newer = "; a newer rocm-boost wrote it" if version > newest_format else ""
        raise BadDocument(f"it has format {version}, and this release reads {known}{newer}")
    return document, version


def field(
    entry: object, name: str, kind: type, *, optional: bool = False, signed: bool = False
) -> Any:
    if not isinstance(entry, dict) or name not in entry:
        raise BadDocument(f"{name!r} is missing")
    value = entry[name]
    if value is None and optional:
        return None
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise BadDocument(f"{name!r} is not a {_KINDS.get(kind, 'boolean')}")
    lowest = -(2**63) if signed else 0
    if kind in (int, float) and not (lowest <= value < 2**63 and math.isfinite(value)):
        raise BadDocument(f"{name!r} is out of range")
    # These texts reach terminals and logs.
    if kind is str and not (len(value) <= 1000 and value.isprintable()):
        raise BadDocument(f"{name!r} is not a short line of text")
    return value
