"""What a trial needs of a call and of its spec, whatever their kind."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from rocm_boost.hardware.devices import Device

if TYPE_CHECKING:
    from torch import Tensor

Runner = Callable[[Any], Any]
"""Takes a call, and makes it in one particular way."""


@dataclass(frozen=True)
class TrialSpec(abc.ABC):
    is_sampled: ClassVar[bool] = False
    """Its stock call can cost far too much to race, so trials use `sample`."""

    device: Device
    _: KW_ONLY
    replayed: bool = False
    """The call is for a graph, which will replay it without its Python."""

    @property
    @abc.abstractmethod
    def example(self) -> str:
        """The exact sizes, for a person to read."""

    @property
    @abc.abstractmethod
    def sizes(self) -> dict[str, int]:
        """The fields that differ between calls of one shape class. Their names are stored."""

    @property
    @abc.abstractmethod
    def nbytes(self) -> int:
        """Roughly the memory of its inputs and output."""

    @property
    def work(self) -> int:
        """Any measure that grows as the call's time does."""
        return math.prod(self.sizes.values())

    @property
    def seeded_sizes(self) -> dict[str, int]:
        """What `TrialCall.seeded` is given: `sizes`, and any that a trial must make up."""
        return self.sizes

    def lookalikes(self) -> Sequence[TrialSpec]:
        """Specs of the same sizes whose work differs in what only the GPU reads, such as a length.

        One choice must serve them all, so the winner is tried on each. The program's own call could
        be like any of them, so a trial then uses seeded calls alone.
        """
        return ()

    @property
    def has_run_out(self) -> bool:
        """Whether the stock call has just run out of memory, so that the program cannot wait."""
        return False

    def sample(self, free_bytes: int) -> TrialSpec:
        """The same call, cut down to what fills the GPU and surely fits."""
        return self

    def resized(self, name: str, value: int) -> TrialSpec:
        """With another value for one of `sizes`."""
        changes: dict[str, Any] = {name: value}
        return dataclasses.replace(self, **changes)


class TrialCall:
    """The defaults suit a function that returns a new tensor, and changes no argument."""

    __slots__ = ()

    def stock(self) -> Any:
        """Make the call as the host would have."""
        raise NotImplementedError

    def inputs(self) -> Sequence[Tensor]:
        """The tensors that hold its data. If any is all zeros or not finite, a trial ignores it."""
        raise NotImplementedError

    def seeded(self, sizes: Mapping[str, int]) -> TrialCall:
        """A call of the same layout at these sizes, on new tensors of seeded random numbers.

        This call's own tensors may hold anything, since only their layout is read.
        """
        raise NotImplementedError

    def cropped(self, sizes: Mapping[str, int]) -> TrialCall:
        """A part of this call's own data, at the `seeded_sizes` of its spec's sample."""
        raise NotImplementedError

    def exact(self) -> Tensor | None:
        """The output in float64, where the stock call is too coarse to check candidates against."""
        return None

    def on_scratch_output(self) -> TrialCall:
        """The same call, writing nowhere that the program can see."""
        return self

    def output(self, returned: Any) -> Any:
        """The tensor that making this call produced, given what it returned."""
        return returned

    def like_stock(self, plan: Runner) -> Runner:
        """`plan`, with its output laid out as the stock call's. It runs once for each signature."""
        return plan

    def slice_if_oversized(self, free_bytes: int) -> TrialCall | None:
        """Part of the call to check candidates on, if the stock call cannot fit in memory."""
        return None

    def slice_under_repair(self, free_bytes: int) -> TrialCall | None:
        """Part of the call to check candidates on, if the repair costs too much to race."""
        return None


def run_stock(call: TrialCall) -> Any:
    return call.stock()
