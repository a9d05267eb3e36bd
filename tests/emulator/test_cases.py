"""No kernel and no shipped tile stays out of the emulator, and no output passes unwritten."""

import ast

import pytest
import torch

from rocm_boost.ops import paged_batch, tiles
from rocm_boost.ops.attention_checks import MAX_HEAD_DIM, MIN_HEAD_DIM
from tests import rig
from tests.emulator.card import Card
from tests.emulator.cases import CASES
from tests.emulator.problem import Problem, WrongAnswer


def launched_kernels(folder):
    """The Triton functions that no other Triton function uses. Only a launch can reach those."""
    functions = [
        node
        for path in folder.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.FunctionDef) and "jit" in names_in(node.decorator_list)
    ]
    used = names_in(statement for function in functions for statement in function.body)
    return {function.name for function in functions} - used


def names_in(trees):
    nodes = [node for tree in trees for node in ast.walk(tree)]
    plain = {node.id for node in nodes if isinstance(node, ast.Name)}
    return plain | {node.attr for node in nodes if isinstance(node, ast.Attribute)}


def test_every_kernel_has_a_case():
    with_a_case = {case.kernel for case in CASES.values() if case.in_ci}
    assert launched_kernels(rig.ROOT / "rocm_boost/ops") == with_a_case, "see docs/kernels.md"


@pytest.mark.parametrize("family", ["RDNA 3", "RDNA 3.5", "RDNA 4"])
def test_the_settings_hold_every_shipped_tile(family):
    dims = range(MIN_HEAD_DIM, MAX_HEAD_DIM + 1)
    for name in ("dense-attention", "packed-attention"):
        settings = CASES[name].settings(family)
        # A tile counts for a head dim if it is emulated at one with the same candidates.
        emulated = {(tiles.attention_tiles(family, s["dim"]), s["tile"]) for s in settings}
        rows = {tiles.attention_tiles(family, dim) for dim in dims}
        assert emulated == {(row, tile) for row in rows for tile in row}
    assert {s["tile"] for s in CASES["gemm"].settings(family)} == set(tiles.gemm_tiles(family))


@pytest.mark.parametrize("family", ["RDNA 3", "RDNA 3.5", "RDNA 4"])
@pytest.mark.parametrize(
    ("step", "shipped"), [("prefill", tiles.prefill_tiles), ("decode", tiles.decode_tiles)]
)
def test_the_settings_hold_every_paged_tile(family, step, shipped):
    rows = {shipped(family, dim) for dim in range(MIN_HEAD_DIM, paged_batch.MAX_HEAD_DIM + 1)}
    settings = CASES[f"paged-{step}-packed"].settings(family)
    emulated = {(shipped(family, s["dim"]), s["tile"]) for s in settings}
    assert emulated == {(row, tile) for row in rows for tile in row}


def test_an_output_that_no_kernel_wrote_is_wrong():
    card, zeros = Card("gfx1151", compiler=None), torch.zeros(1000, dtype=torch.float64)
    problem = Problem("unwritten", lambda: torch.empty(1000, dtype=torch.bfloat16), zeros, zeros, 0)
    assert card.call(problem.call).isnan().all()
    with pytest.raises(WrongAnswer, match="an error of nan"):
        problem.check(card)
    assert not torch.are_deterministic_algorithms_enabled()
