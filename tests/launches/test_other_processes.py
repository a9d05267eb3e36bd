"""The same tests on older hosts, and the tiles compiled for AMD cards."""

from pathlib import Path

import pytest

from tests import rig

HERE = Path(__file__).parent
GATES, OWN = HERE / "test_prefill_tile.py", HERE / "test_own_attention.py"
TILES = HERE / "test_tiles_are_right.py"
OLDEST_VLLM, FIRST_WITH_W4A16, LAST_WITH_WIDE_TILES, _ = rig.RELEASES["vllm"]


def test_oldest_vllm():
    selection = "(vllm and (core or prefill_tile or own_attention) and not w4a16) or unified_tile"
    files = (GATES, OWN, TILES, HERE / "test_unified_tile.py")
    rig.run_pytest(*files, args=["-k", selection], hosts={"vllm": OLDEST_VLLM})


def test_first_vllm_with_w4a16():
    files = (TILES, HERE / "test_w4a16_tile.py")
    selection = "(w4a16 and core) or w4a16_tile"
    rig.run_pytest(*files, args=["-k", selection], hosts={"vllm": FIRST_WITH_W4A16})


def test_last_vllm_with_wide_tiles():
    selection = "vllm and (prefill_tile or core) and not unified and not w4a16"
    rig.run_pytest(GATES, OWN, TILES, args=["-k", selection], hosts={"vllm": LAST_WITH_WIDE_TILES})


def test_oldest_sglang():
    gemm = [HERE.parent / f"gemm/test_{name}.py" for name in ("backends", "guards", "compiled")]
    hosts = {"sglang": rig.RELEASES["sglang"][0]}
    files = (GATES, OWN, TILES, *gemm, HERE.parent / "attention/test_sglang.py")
    rig.run_pytest(*files, args=["-k", "sglang or gemm"], hosts=hosts)


@pytest.mark.parametrize(
    ("selection", "hosts"), [("newest", {}), ("older", {"vllm": LAST_WITH_WIDE_TILES})], ids=str
)
def test_tiles_compile_for_amd_and_fit(selection, hosts):
    compiling = {"TRITON_INTERPRET": None}
    cases = HERE / "amd_compile_cases.py"
    rig.run_pytest(cases, args=["-k", selection], hosts=hosts, env=compiling)
