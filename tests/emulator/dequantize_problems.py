"""The dequantising kernel's problems."""

import torch

from rocm_boost.ops import dequantize
from tests.emulator.problem import Problem
from tests.rig.int4 import random_weight


def settings(family, *, dtype):
    """It has no tiles. Each form of zero points is another variant."""
    return [{"dtype": dtype, "zeros": zeros} for zeros in ("packed", "constant", "plain")]


def slab(dtype, zeros):
    """Rows that start inside a word of zero points, and columns that end inside a block."""
    weight, answer = random_weight(24, 2048 + 128, 64, dtype, zeros)
    answer = answer[5:19]

    def call():
        return dequantize.dequantize(weight, 5, torch.empty(answer.shape, dtype=dtype))

    yield Problem("a slab from the middle", call, answer, answer.abs() / 2, 0)
