"""The typed answers that the package gives: a patch's state, a declined call, and advice."""

from __future__ import annotations

import enum
from typing import NamedTuple

PREDICTED = " (predicted)"


class State(str, enum.Enum):
    """From the most active to the least."""

    ON = "on"
    TRIAL = "trial"
    FAILED = "failed"
    UPSTREAM = "upstream"
    OFF = "off"
    UNSUPPORTED = "unsupported"
    DISABLED = "disabled"


class Verdict(NamedTuple):
    """A state, with the reason for it."""

    state: State
    reason: str
    predicted: bool = False
    """It was read from the installed files, and not seen in this process."""
    lost_its_trials: bool = False
    is_bypassed: bool = False
    """The host's defaults send no calls to its site."""

    @property
    def text(self) -> str:
        return self.reason + PREDICTED * self.predicted


class Why(enum.Enum):
    """The kinds of reason for which a patch does not take a call."""

    UNSUPPORTED = enum.auto()
    """The patch cannot make such a call."""
    NO_EFFECT = enum.auto()
    """It could, and would change nothing."""
    UPSTREAM = enum.auto()
    """The host already does what the patch would."""
    OUTSIDE_LIMITS = enum.auto()
    NOT_CHOSEN = enum.auto()
    """No rule, measurement or setting gives it the call."""
    LOST = enum.auto()
    """A trial on this machine chose the stock call."""
    TOO_SMALL = enum.auto()
    ON_CPU = enum.auto()
    NOT_NOW = enum.auto()


class Decline(NamedTuple):
    why: Why
    reason: str


WARNING = "warning"
TIP = "tip"
"""Nothing is known to be wrong, but the user may be able to do better."""


class Advice(NamedTuple):
    id: str
    cause: str
    remedy: str
    level: str = WARNING
    source: str | None = None
    """The address of the public report that it rests on."""
