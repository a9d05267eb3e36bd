"""The `ROCM_BOOST_*` variables."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from rocm_boost.hardware import architectures

PREFIX = "ROCM_BOOST_"
TUNING = "ROCM_BOOST_TUNING"
"""Internal: `rocm-boost tune` sets it for the processes that it starts."""
RUN_VARIABLE = "_ROCM_BOOST_RUN"
"""Internal: it tells a worker which program started it. With `PREFIX`, 0.1.0 would warn of it."""
TRIAL, RUNS = "trial", "runs"

Value = int | float | str

_VARIABLES = tuple(PREFIX + name for name in ("DISABLE", "ENABLE", "SET", "ARCH", "LOG", "HOME"))
_LOG_LEVELS = ("debug", "info", "warning", "off")
_UNBOUNDED = 2**31
_YES = frozenset({"1", "true", "yes", "y", "on"})
_NO = frozenset({"0", "false", "no", "n", "off"})
_SEPARATOR = "[,; ]"


@dataclass(frozen=True)
class Parameter:
    """Something that `ROCM_BOOST_SET` can set, with the values that it may take."""

    name: str
    meaning: str
    low: float = 0
    high: float = _UNBOUNDED
    power_of_two: bool = False
    fractional: bool = False
    choices: tuple[str, ...] = ()
    tile: bool = False
    """A bad tile means the stock launch: a default in its place is not what the user asked."""

    def accepts(self, value: object) -> bool:
        if self.choices:
            return isinstance(value, str) and value in self.choices
        if isinstance(value, bool) or not isinstance(value, int | float):
            return False
        if isinstance(value, float) and not self.fractional:
            return False
        in_range = self.low <= value <= self.high
        return in_range and not (self.power_of_two and int(value) & (int(value) - 1))

    @property
    def allowed(self) -> str:
        if self.choices:
            return "one of " + ", ".join(self.choices)
        kind = "power of two" if self.power_of_two else "whole number"
        end = "" if self.high == _UNBOUNDED else f" to {self.high}"
        return f"a {'number' if self.fractional else kind} from {self.low}{end}"

    def read(self, text: str) -> Value:
        """Parse the user's text. Raises ValueError, naming the nearest valid value."""
        if self.choices:
            if text in self.choices:
                return text
            raise ValueError(f"must be {self.allowed}{suggest(text, self.choices)}")
        try:
            value = float(text) if self.fractional else int(text)
        except ValueError:
            hint = ", with no comma or space" if re.search(_SEPARATOR, text) else ""
            raise ValueError(f"must be {self.allowed}{hint}") from None
        if self.accepts(value):
            return value
        nearest = max(self.low, min(self.high, value))
        if self.power_of_two:
            below = 1 << (int(nearest).bit_length() - 1)
            nearest = min(below, 2 * below, key=lambda option: abs(option - nearest))
        raise ValueError(f"must be {self.allowed} (nearest: {nearest})")


TRIAL_PARAMETERS = (
    Parameter("seconds", "start no further candidate after this long in a trial", fractional=True),
    Parameter("total_seconds", "start no further trial after this long in all", fractional=True),
)

Parameters = Mapping[str, Iterable[Parameter]]
"""Each patch's name, with its parameters."""


@dataclass(frozen=True)
class Schema:
    """The names that the variables may hold."""

    parameters: Parameters
    sites: Collection[str]
    not_enabled_by_all: Collection[str]
    not_disabled_by_all: Collection[str]


@dataclass(frozen=True)
class Settings:
    disabled: frozenset[str] = frozenset()
    """Names of patches and sites, `trial` and `runs`. `all` is spelled out as patch names."""
    enabled: frozenset[str] = frozenset()
    values: Mapping[str, Mapping[str, Value]] = field(default_factory=dict)
    bad_tiles: frozenset[str] = frozenset()
    """Patches for which the user set an invalid tile."""
    arch: str | None = None
    log: str | None = None
    home: str | None = None
    tuning: bool = False
    problems: tuple[str, ...] = ()
    """One sentence for each thing that was ignored."""

    def set_for(self, patch: str) -> Mapping[str, Value]:
        return self.values.get(patch, {})


def ours(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: environ[name] for name in list(environ) if name.startswith(PREFIX)}


def parse(environ: Mapping[str, str], schema: Schema) -> Settings:
    """Read the variables. Never raises: what cannot be used is named in `problems`."""
    problems = [
        f"{name} is not a rocm-boost variable{suggest(name, _VARIABLES)}"
        for name, text in ours(environ).items()
        if name not in (*_VARIABLES, TUNING) and text
    ]

    def read(name: str) -> str:
        text = environ.get(PREFIX + name, "")
        if name != "HOME":  # Docker's and systemd's files keep a trailing comment in the value.
            text = re.sub("#.*", "", text)
        return text.strip().strip("\"'").strip()

    parameters = {**schema.parameters, TRIAL: TRIAL_PARAMETERS, RUNS: ()}
    values, bad_tiles = _assignments(read("SET"), parameters, problems)
    all_off = set(parameters).difference(schema.not_disabled_by_all)
    all_on = set(schema.parameters).difference(schema.not_enabled_by_all)
    disabled = _names("DISABLE", read("DISABLE"), [*parameters, *schema.sites], all_off, problems)
    enabled = _names("ENABLE", read("ENABLE"), [*schema.parameters], all_on, problems) - disabled
    arch = architectures.parse(read("ARCH")) or read("ARCH")
    return Settings(
        disabled=disabled,
        enabled=enabled,
        values=values,
        bad_tiles=bad_tiles,
        arch=_one_of("ARCH", arch, architectures.FAMILIES, problems),
        log=_one_of("LOG", read("LOG").lower(), _LOG_LEVELS, problems),
        home=read("HOME") or None,
        tuning=bool(read("TUNING")),
        problems=tuple(dict.fromkeys(problems)),
    )


def flag(name: str) -> bool | None:
    """Another library's on/off variable, or None if it is unset or says neither."""
    word = os.environ.get(name, "").strip().lower()
    return True if word in _YES else False if word in _NO else None


def normalize(name: str) -> str:
    """A patch name as we spell it."""
    return name.lower().replace("_", "-")


def suggest(word: str, valid: Iterable[str]) -> str:
    """The end of a message about a bad word: the nearest valid one."""
    nearest = difflib.get_close_matches(word[:100], sorted(valid), n=1, cutoff=0)
    return f" (nearest: {nearest[0]})" if nearest else ""


def _items(text: str, separator: str = _SEPARATOR) -> list[str]:
    text = " ".join(re.sub("[\"']", "", text).lower().split())
    text = text.replace(" =", "=").replace("= ", "=")
    return [item for part in re.split(separator, text) if (item := part.strip(",; "))]


def _one_of(variable: str, word: str, valid: Iterable[str], problems: list[str]) -> str | None:
    if word and word not in valid:
        problems.append(f"{PREFIX}{variable}: ignoring unknown {word!r}{suggest(word, valid)}")
        return None
    return word or None


def _names(
    variable: str, text: str, valid: list[str], for_all: set[str], problems: list[str]
) -> frozenset[str]:
    items = _items(text)
    if len(items) == 1 and items[0] in _YES | _NO:
        if variable == "DISABLE":
            return frozenset(for_all if items[0] in _YES else ())
        # These read as "turn the package on" or "off", and must not force untimed patches.
        hint = "is on without it" if items[0] in _YES else f"stays on: use {PREFIX}DISABLE=all"
        problems.append(
            f"{PREFIX}{variable}: ignoring {items[0]!r}: it takes patch names, "
            f"and rocm-boost {hint}"
        )
        return frozenset()
    names: set[str] = set()
    for item in items:
        if item == "all":
            names.update(for_all)
        elif normalize(item) in valid:
            names.add(normalize(item))
        elif item in _YES | _NO:
            problems.append(f"{PREFIX}{variable}: ignoring {item!r} in a list of patch names")
        elif item != "none":
            _one_of(variable, item, [*valid, "all"], problems)
    return frozenset(names)


def _assignments(
    text: str, schema: Parameters, problems: list[str]
) -> tuple[dict[str, dict[str, Value]], frozenset[str]]:
    known = {
        normalize(f"{patch}.{parameter.name}"): (patch, parameter)
        for patch, parameters in schema.items()
        for parameter in parameters
    }
    values: dict[str, dict[str, Value]] = {}
    bad_tiles: set[str] = set()
    # A value runs up to the next name, so that `rows=1,024` is refused whole and not read as 1.
    for item in _items(text, rf"{_SEPARATOR}(?=[^,; ]*=|[a-z][\w-]*\.)"):
        key, _, value = item.partition("=")
        if normalize(key) not in known:
            spelled = [f"{patch}.{parameter.name}" for patch, parameter in known.values()]
            _one_of("SET", key or item, spelled, problems)
            continue
        patch, parameter = known[normalize(key)]
        try:
            values.setdefault(patch, {})[parameter.name] = parameter.read(value)
        except ValueError as error:
            outcome = f"{patch} keeps the stock launch" if parameter.tile else "it is ignored"
            problems.append(f"{PREFIX}SET: {item!r} {error}; {outcome}")
            if parameter.tile:
                bad_tiles.add(patch)
    return values, frozenset(bad_tiles)
