"""What a trial needs of a call, whatever its kind."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

Runner = Callable[[Any], Any]
"""Takes a call, and makes it in one particular way."""


class TrialCall:
    """The defaults suit a function that returns a new tensor, and changes no argument."""

    __slots__ = ()

    def stock(self) -> Any:
        """Make the call as the host would have."""
        raise NotImplementedError

    def inputs(self) -> Sequence[Tensor]:
        """The tensors that hold its data. A trial waits while any is all zeros or not finite."""
        raise NotImplementedError

    def on_scratch_output(self) -> TrialCall:
        """The same call, writing nowhere that the program can see."""
        return self

    def output(self, returned: Any) -> Any:
        """The tensor that making this call produced, given what it returned."""
        return returned

    def race_bytes(self) -> int:
        """The memory that a race takes beyond what the stock call needs anyway."""
        return 2 * sum(tensor.nbytes for tensor in self.inputs())

    def slice_if_oversized(self, free_bytes: int) -> TrialCall | None:
        """Part of the call to check candidates on, if the stock call cannot fit in memory."""
        return None

    def slice_under_repair(self, free_bytes: int) -> TrialCall | None:
        """The same, if the repair costs too much to race."""
        return None


def run_stock(call: TrialCall) -> Any:
    return call.stock()
