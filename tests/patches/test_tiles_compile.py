"""The tiles that patches offer, compiled for AMD cards in a process without the interpreter."""

from pathlib import Path

import pytest

from tests import rig

pytestmark = pytest.mark.slow

CASES = Path(__file__).with_name("amd_compile_cases.py")


@pytest.mark.parametrize(
    ("selection", "hosts"), [("newest", {}), ("older", {"vllm": "0.30.0"})], ids=str
)
def test_tiles_compile_for_amd_and_fit(selection, hosts):
    rig.run_pytest(CASES, args=["-k", selection], hosts=hosts, env={"TRITON_INTERPRET": None})
