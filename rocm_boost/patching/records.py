"""The records that describe a patch. They hold no state, and need neither torch nor a host."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from rocm_boost.hardware.devices import Device
from rocm_boost.settings import Parameter, Value
from rocm_boost.tuning.trial import Runner

Values = Mapping[str, Value]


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
    state: State
    reason: str


class Moved(Exception):
    """The host's code is not what a seam expects."""


class Moot(str):
    """A cause for declining that is nobody's mistake: the patch would change nothing."""

    __slots__ = ()


class Upstream(Moot):
    """A cause for declining when the host already does what the patch would."""

    __slots__ = ()


class Facts(Protocol):
    """What a route knows of a call. Calls with equal facts are decided alike."""

    @property
    def device(self) -> Device: ...

    @property
    def shape(self) -> str:
        """The part of the shape class that a model fixes."""

    @property
    def size(self) -> str | None:
        """The coarse part of the shape class, or None for a call that no trial would repay."""

    @property
    def example(self) -> str:
        """The exact sizes, for a person to read."""

    @property
    def unusual(self) -> str | None:
        """Why no speed-up may take the call, if none may. Its sizes may then be placeholders."""

    @property
    def observed(self) -> bool:
        """Whether the program's own code would see a trial's extra calls, and skew its times."""

    @property
    def compiled(self) -> bool:
        """Whether the call comes from code that `torch.compile` made."""


F = TypeVar("F", bound=Facts)


def no_objection(*_: object) -> None:
    return None


@dataclass(frozen=True)
class Seam:
    """A place in a host where calls are intercepted. Patches that meet there share it."""

    name: str
    modules: tuple[str, ...]
    """The leaf module that defines the target, under each name that releases have given it."""
    marker: str
    """A pattern that the module's source matches while the target is there."""
    installer: str
    """`module:function`, called with the host's module, a `Swaps` and the seam's `Router`."""
    further_modules: str = ""
    """A pattern for the names of more modules to patch, wherever the marker matches."""
    bypassed: Callable[[str], str | None] = no_objection
    """Why the host's defaults never come this way on an architecture, if they do not."""
    eager_only: bool = False
    """The host caches graphs without guards, so a traced call must stay as it is."""

    @property
    def host(self) -> str:
        return self.modules[0].partition(".")[0]


@dataclass(frozen=True)
class Site(Generic[F]):
    """What one patch does at one seam. A check returns its cause for declining, or None."""

    seam: Seam
    guard: Callable[[F], str | None]
    """Whether the patch is safe for such a call. Nothing overrides it."""
    candidates: Callable[[F], Sequence[Values]]
    """Parameters to race, best first. The shipped rule and `ROCM_BOOST_ENABLE` take the first."""
    prepare: Callable[[F, Values], Runner]
    """Returns the function that makes the route's call in the patched way."""
    gate: frozenset[str] = frozenset()
    """The architectures of the shipped rule."""
    rule: Callable[[F], str | None] = no_objection
    """What else the shipped rule asks of a call."""
    fits: Callable[[F, Values], str | None] = no_objection
    """Whether these parameters are valid for such a call."""
    predict: Callable[[str, str, Verdict], Verdict | None] = no_objection
    """Corrects the state that `status` expects, given the module's source and an architecture."""


@dataclass(frozen=True)
class Limit(Parameter):
    """A bound on the shapes that were timed upstream. 0 lifts it.

    The default confines the shipped rule and `ROCM_BOOST_ENABLE`. A value that the user set
    confines trials and measured results too.
    """

    default: int = 0
    holds: Callable[[Any, int], bool] = lambda facts, value: True


@dataclass(frozen=True)
class Variable:
    """An environment variable that a patch sets for the whole process, as the GPU starts."""

    name: str
    value: str
    predict: Callable[[Sequence[Device]], Verdict]
    """Whether to set it, given every visible GPU. Has no side effects."""
    measure: Callable[[Sequence[Device]], Verdict] | None = None
    """Runs the trial that `predict` asked for, and answers in its place."""


@dataclass(frozen=True)
class Example:
    """A call that shows a patch at work, for `bench`, `tune` and the contract tests."""

    title: str
    workload: str
    """`module:function` in `rocm_boost.workloads`, or a full module path."""
    shape: Mapping[str, Any]
    small: Mapping[str, Any] = field(default_factory=dict)
    """Changes to `shape` that make the call quick on a CPU."""
    dtype: str = "bfloat16"


@dataclass(frozen=True)
class Patch:
    name: str
    summary: str
    sites: tuple[Site[Any], ...] = ()
    variable: Variable | None = None
    parameters: tuple[Parameter, ...] = ()
    examples: tuple[Example, ...] = ()
    repair: bool = False
    """It mends wrong output, so timing never decides whether it runs."""
    rescue: bool = False
    """A repair for calls that would raise. Without it no output is wrong, and no card is known to
    need it until a call does."""
    own_kernel: bool = False
    """It replaces the host's kernel. So it may run under a repair, and is never first used
    during graph capture."""
    lean: bool = False
    """It never holds a whole score matrix, so it can stand in where that does not fit."""

    @property
    def mends_output(self) -> bool:
        return self.repair and not self.rescue

    @property
    def limits(self) -> list[Limit]:
        return [parameter for parameter in self.parameters if isinstance(parameter, Limit)]

    def invalid(self, values: Values) -> str | None:
        """Why stored or imported values cannot be this patch's parameters, if they cannot."""
        known = {p.name: p for p in self.parameters if not isinstance(p, Limit)}
        for name, value in values.items():
            if name not in known:
                return f"{self.name} has no parameter {name!r}"
            if not known[name].accepts(value):
                return f"{self.name}.{name} must be {known[name].allowed}, not {value!r}"
        return None
