"""Damaged code must fail the very cases that the real code passes in `test_kernels`."""

import re

import pytest

from tests.emulator.card import Card
from tests.emulator.cases import CASES
from tests.emulator.fault import Fault
from tests.emulator.problem import WrongAmountOfWork, WrongAnswer

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("arch", ["gfx1151", "gfx1201"])]

HEADER, BRANCH = "Inner Loop Header", "s_cbranch_scc"
BARRIER = r"s_barrier\n|s_barrier_signal -1\s+s_barrier_wait -1\n"


@pytest.fixture
def sabotage(arch, compiler):
    """Check a case's first tile, with the first match in its main loop replaced."""

    def check(name, pattern, replacement):
        def edit(assembly):
            before, *loops = assembly.split(HEADER)
            # Attention's first loop, which finds maxima, is only for large scores.
            main = next(i for i, loop in enumerate(loops) if "v_max" not in loop.split(BRANCH)[0])
            loops[main], count = re.subn(pattern, replacement, loops[main], count=1)
            assert count, f"no {pattern} in the loop"
            return HEADER.join([before, *loops])

        card, case = Card(arch, compiler(), edit), CASES[name]
        case.check(card, case.settings(card.family)[0])

    return check


def test_a_corrupted_instruction_in_attention(sabotage):
    with pytest.raises(WrongAnswer):
        sabotage("dense-attention", "v_exp_f32_e32 (.*), .*", r"v_mov_b32_e32 \1, 0")


def test_a_corrupted_instruction_in_the_gemm(sabotage):
    with pytest.raises(WrongAnswer):
        sabotage("gemm", "16x16x16_bf16", "16x16x16_f16")


def test_a_corrupted_instruction_that_the_second_attempt_hides(sabotage):
    """An infinite weight makes every block start again, and so the answer is right."""
    with pytest.raises(WrongAmountOfWork):
        sabotage("dense-attention", "v_exp_f32_e32 (.*), .*", r"v_mov_b32_e32 \1, 0x7f800000")


@pytest.mark.parametrize("name", ["dense-attention", "gemm"])
def test_a_removed_barrier(sabotage, name):
    # The waves run in turn, so the first may read what a later one has yet to write.
    with pytest.raises(Fault, match=r"a race between waves|shared memory read before"):
        sabotage(name, BARRIER, "\n")


def test_a_removed_wait(sabotage):
    with pytest.raises(Fault, match="used before the wait"):
        sabotage("dense-attention", r"s_waitcnt vmcnt.*|s_wait_loadcnt .*", "")
