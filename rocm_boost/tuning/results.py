"""What a trial finds out."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rocm_boost import installed
from rocm_boost.hardware.devices import Device
from rocm_boost.ops.tiles import KERNEL_VERSION
from rocm_boost.settings import Value

TIMED = "timed"
UNTIMED = "untimed"
SKIPPED = "skipped"
RUNNING = "running"
"""Only format 1 wrote this. `crashes` keeps that record now."""
WRONG = "wrong"
FAILED = "failed"
CRASHED = "crashed"
DROPPED = frozenset({WRONG, FAILED, CRASHED})
"""Outcomes after which a candidate never runs again."""
OUTCOMES = DROPPED | {TIMED, UNTIMED, SKIPPED, RUNNING}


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

    @property
    def host_name(self) -> str:
        return self.host.partition(" ")[0]


class Key(NamedTuple):
    stack: Stack
    site: str
    shape: str
    size: str
    replayed: bool = False
    """The calls are replayed in a graph, and were timed so."""
    part: int = 1
    """Each later part is for the calls of the class that lie outside the earlier ones' bounds."""

    def within_rule_of(self, patch: str) -> Key:
        """A class of their own for calls that a rule covers: a "no" elsewhere must not end it."""
        return self._replace(size=f"{self.size}, within the {patch} rule")

    @property
    def label(self) -> str:
        """The shape class, for a person to read."""
        part = f", part {self.part}" if self.part > 1 else ""
        return f"{self.shape}, {self.size}{', replayed' * self.replayed}{part}"


def digest(value: Key | Stack | str) -> str:
    """A file's name for it. That of a stack is part of the format."""
    fields = dataclasses.astuple(value) if isinstance(value, Stack) else str(value)
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()[:16]


Sizes = tuple[tuple[str, int], ...]
"""Some of a call's sizes, by name."""


class Saving(NamedTuple):
    """How much sooner than the stock call a candidate ends, on a call of so much work."""

    work: int
    ms: float


@dataclass(frozen=True)
class Timing:
    candidate: Candidate
    outcome: str
    ms: float | None = None
    confirmed: bool = False
    """It passed on seeded inputs. If it was timed, the race was quiet or a second one agreed."""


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
    within_rule: bool = False
    """A shipped rule covers these calls."""
    noisy_races: int = 0
    """How many in a row have left the choice unconfirmed."""
    smallest: Sizes = ()
    largest: Sizes = ()
    """Bounds on the calls that it holds for, if the winner was slower elsewhere in the class."""
    unannounced: bool = False
    """A program captures such calls, and does not say when it is warming up for that."""
    work: int | None = None
    """The `TrialSpec.work` of the call that was timed, if that is known."""
    savings: tuple[Saving, ...] = ()
    """Those of the choice at the edges of the class, where it raced the stock call."""

    def covers(self, sizes: Mapping[str, int]) -> bool:
        return all(sizes.get(name, bound) >= bound for name, bound in self.smallest) and all(
            sizes.get(name, bound) <= bound for name, bound in self.largest
        )

    @property
    def is_open(self) -> bool:
        """Whether it lists a candidate that waits for its turn, or for a confirmation."""
        listed = (t for t in self.timings if t.candidate != STOCK and t.outcome not in DROPPED)
        return self.standing_choice is None or not all(timing.confirmed for timing in listed)

    @property
    def standing_choice(self) -> Candidate | None:
        """The choice, unless it has failed since."""
        return None if self.choice in self.dropped else self.choice

    def is_confirmed(self, candidate: Candidate) -> bool:
        return any(timing.confirmed for timing in self.timings if timing.candidate == candidate)

    @property
    def dropped(self) -> dict[Candidate, Timing]:
        return {timing.candidate: timing for timing in self.timings if timing.outcome in DROPPED}

    @property
    def running(self) -> list[Candidate]:
        return [timing.candidate for timing in self.timings if timing.outcome == RUNNING]

    def ms(self, candidate: Candidate | None) -> float | None:
        return next((timing.ms for timing in self.timings if timing.candidate == candidate), None)

    def noting(self, *timings: Timing) -> Result:
        """This result, with these timings in place of any for the same candidates."""
        merged = {timing.candidate: timing for timing in (*self.timings, *timings)}
        return dataclasses.replace(self, timings=tuple(merged.values()))
