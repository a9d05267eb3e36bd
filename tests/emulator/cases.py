"""What is executed in emulation. Every kernel in rocm_boost/ops needs an entry in CASES."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import bfloat16, float16

from tests.emulator import attention_problems as attention
from tests.emulator import gemm_problems as gemm


class Case(NamedTuple):
    kernel: str
    """The name of the Triton function that the problems launch."""
    settings: Callable
    """From a GPU family to keywords for `problems`, one set for each tile. CI takes the first."""
    problems: Callable
    """Yields `Problem`s. Compiling takes longest, so they should share one compiled variant."""
    has_loop: bool = True
    """Real sizes get a loop, so a problem whose loop was unrolled away would test other code."""
    in_ci: bool = True
    """False leaves a further form of a kernel to `--every-tile`, to save CI's time."""

    def check(self, card, setting):
        for problem in self.problems(**setting):
            problem.check(card)
        assembly = card.launched[self.kernel].assembly
        assert not self.has_loop or "Loop Header" in assembly, "too small a problem for a loop"


CASES = {
    "dense-attention": Case(
        "attention_kernel",
        partial(attention.settings, dtype=bfloat16, first_dim=72),
        attention.dense,
    ),
    "dense-attention-fp16": Case(
        "attention_kernel",
        partial(attention.settings, dtype=float16, first_dim=128, spare_columns=8),
        attention.dense,
    ),
    "packed-attention": Case(
        "attention_kernel",
        partial(attention.settings, dtype=bfloat16, first_dim=64, spare_columns=8),
        attention.packed,
    ),
    "packed-attention-fp16": Case(
        "attention_kernel",
        partial(attention.settings, dtype=float16, first_dim=80),
        attention.packed,
        in_ci=False,
    ),
    "gemm": Case("gemm_kernel", partial(gemm.settings, dtype=bfloat16), gemm.aligned),
    "odd-gemm-fp16": Case("gemm_kernel", partial(gemm.settings, dtype=float16), gemm.odd_sizes),
}
