"""A call with a known answer, and the verdict on what a card makes of it."""

from collections.abc import Callable
from typing import NamedTuple

import torch

LIMIT = 1.5
"""In units of the dtype's epsilon times `Problem.size`. Rounding alone stays under it."""


class WrongAnswer(AssertionError):
    pass


class WrongAmountOfWork(AssertionError):
    pass


class Problem(NamedTuple):
    name: str
    call: Callable[[], torch.Tensor]
    answer: torch.Tensor
    """In float64."""
    size: torch.Tensor
    """For each element, the magnitude that its rounding error grows with."""
    multiplications: int
    """Those that the kernel's `tl.dot`s should make, padding included."""

    def check(self, card):
        result = card.call(self.call)
        assert result.shape == self.answer.shape
        unit = torch.finfo(result.dtype).eps * self.size + 1e-7
        error = ((result.double() - self.answer).abs() / unit).max().item()
        if not error < LIMIT:  # A NaN fails too.
            raise WrongAnswer(f"{self.name}: an error of {error:.2f}, where the limit is {LIMIT}")
        # bfloat16 attention starts again when its main loop goes wrong. Only the count shows that.
        executed = sum(n for opcode, n in card.executed.items() if opcode.startswith("v_wmma"))
        expected = self.multiplications // 16**3
        if executed != expected:
            raise WrongAmountOfWork(f"{self.name}: {executed} matrix instructions, not {expected}")


def random_tensors(dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def round_up(count, block):
    return -(-count // block) * block
