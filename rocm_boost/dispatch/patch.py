"""The records that describe a patch. They hold no state, and need neither torch nor a host."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, TypeVar

from rocm_boost.dispatch.call import Spec
from rocm_boost.dispatch.site import Site, no_objection
from rocm_boost.hardware.devices import Device
from rocm_boost.settings import Parameter, Value
from rocm_boost.tuning.trial_call import Runner
from rocm_boost.verdicts import Decline, Verdict

S = TypeVar("S", bound=Spec)
Values = Mapping[str, Value]
Objection = str | Decline | None
"""What a check returns: None to let the call through, or why not. Plain text means unsupported."""

REPAIR, SPEED_UP = "repair", "speed-up"
SUPPORT = "support"
"""It changes no result and no speed, and only lets the other patches work in a host."""


@dataclass(frozen=True, eq=False)
class Implementation(Generic[S]):
    """How a patch makes one kind of call, at every site that serves that kind."""

    kind: type[S]
    guard: Callable[[S], Objection]
    """Whether the patch is safe for such a call. Nothing overrides it."""
    candidates: Callable[[S], Sequence[Values]]
    """Parameters to race, best first. The shipped rule and `ROCM_BOOST_ENABLE` take the first."""
    prepare: Callable[[S, Values], Runner]
    """Returns the function that takes the kind's `Call`, and makes it in the patched way."""
    _: KW_ONLY
    gate: frozenset[str] = frozenset()
    """The architectures of the shipped rule."""
    timed_at: tuple[str, ...] = ()
    """The sites that the gate is for, if its evidence is about one host's kernel. Else all."""
    rule: Callable[[S], str | None] = no_objection
    """What else the shipped rule asks of a call."""
    upstream: Callable[[S], str | None] = no_objection
    """Says so if the host has tuned the call itself. The shipped rule was timed against an untuned
    call, so it then yields, and a trial decides."""
    fits: Callable[[S, Values], Objection] = no_objection
    """Whether these parameters are valid for such a call."""
    predict: Callable[[Site, str, Verdict], Verdict | None] = no_objection
    """Given a site and an architecture, corrects the state that `status` expects."""


@dataclass(frozen=True)
class Limit(Parameter):
    """A bound on the shapes that were timed upstream. 0 lifts it.

    The default confines the shipped rule and `ROCM_BOOST_ENABLE`. A value that the user set
    confines trials and measured results too.
    """

    default: int = 0
    holds: Callable[[Any, int], bool] = lambda spec, value: True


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
    """`module:function` in `rocm_boost.bench.workloads`, or with a full module path."""
    shape: Mapping[str, Any]
    small: Mapping[str, Any] = field(default_factory=dict)
    """Changes to `shape` that make the call quick on a CPU."""
    dtype: str = "bfloat16"


@dataclass(frozen=True)
class Patch:
    """It implements kinds of call, or sets a variable, or owns sites that change a host's code."""

    name: str
    summary: str
    implementations: tuple[Implementation[Any], ...] = ()
    variable: Variable | None = None
    parameters: tuple[Parameter, ...] = ()
    examples: tuple[Example, ...] = ()
    repair: bool = False
    """It mends wrong output, so timing never decides whether it runs."""
    repairs_its_gate: bool = False
    """A speed-up that is a repair on the cards of its gate, where the stock call can crash."""
    rescue: bool = False
    """A repair for what would raise, not for wrong output. `ROCM_BOOST_ENABLE=all` omits it."""
    own_kernel: bool = False
    """It never calls the host's kernel. So it may run in a repair's place, and its first call,
    which may compile, never comes during graph capture."""
    linear_memory: bool = False
    """It needs no score matrix or workspace, so it can stand in where that does not fit."""
    survives_disable_all: bool = False
    """`ROCM_BOOST_DISABLE=all` depends on it, so only its own name switches it off."""
    gate: frozenset[str] | None = None
    """The architectures that need its load-time changes. None if the card does not matter."""

    @property
    def kind(self) -> str:
        if self.repair or self.gate is not None:
            return REPAIR
        return SPEED_UP if self.implementations or self.variable else SUPPORT

    def kind_on(self, gpus: Iterable[Device]) -> str:
        archs = {gpu.arch for gpu in gpus}
        is_needed = self.repairs_its_gate and any(i.gate & archs for i in self.implementations)
        return REPAIR if is_needed else self.kind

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
