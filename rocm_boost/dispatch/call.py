"""The two halves of a kind of call: its `Spec` describes it, and its `Call` holds the tensors."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from rocm_boost.hardware.devices import Device
from rocm_boost.tuning.trial_call import Runner, TrialCall, TrialSpec


@dataclass(frozen=True)
class Spec(TrialSpec):
    """All that a patch may go by. Calls with equal specs are decided alike.

    The subclass is the name of the kind: sites serve it, and patches implement it. `TrialSpec`
    has what else it must define.
    """

    _: KW_ONLY
    unsupported: str | None = None
    """Why no speed-up may take the call, if none may. Its sizes may then be placeholders."""
    observed: bool = False
    """The program's own code sees each call, so it would see a trial's extra ones."""
    may_need_rescue: bool = False
    """A call of these sizes might fail to launch or fit, so its sizes alone cannot decline it."""

    @property
    @abc.abstractmethod
    def shape(self) -> str:
        """The part of the shape class that a model fixes, such as the dtype. It is stored."""

    @property
    @abc.abstractmethod
    def size(self) -> str | None:
        """The rest of the class, from few values. None if the call is too small for a trial."""

    @property
    def is_decode_step(self) -> bool:
        """Whether its sizes change at every step, so that deciding each would cost too much."""
        return False


class Call(TrialCall):
    """One intercepted call. `TrialCall` has the other methods: `stock`, `inputs` and `seeded`."""

    __slots__ = ()

    def describe(self) -> Spec:
        raise NotImplementedError

    def preflight(
        self, can_rescue: Callable[[Device], bool], run_as: Callable[[Any, Hashable], Any]
    ) -> Runner | None:
        """Find out whether the stock call would fail. It runs once for each signature.

        If the answer can differ between calls of one signature, return a runner that finds it out
        each time, and hands the call back with `run_as(call, answer)`.
        """
        return None
