"""`moe-tile` in other processes: on the oldest vLLM, and compiled without the interpreter."""

import pytest

from tests import rig

pytestmark = pytest.mark.slow


def test_oldest_vllm():
    files = ("tests/patches/test_moe_tile.py", "tests/patches/test_moe_tile_trial.py")
    selection = "not (newest or real_trial or fp8-rows or int4-zeros or each_tile)"
    rig.run_pytest(*files, args=["-k", selection], hosts={"vllm": rig.RELEASES["vllm"][0]})


def test_tiles_compile_for_rdna():
    rig.run_pytest("tests/patches/moe_compile_cases.py", env={"TRITON_INTERPRET": None})
