"""SGLang decides at import that it is on ROCm, so its cases run in a process of their own."""

from pathlib import Path

import pytest

from tests import rig
from tests.rig.installation import ROCM_SITE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(rig.has_gpu(), reason="the stand-in cards need a CPU build of torch"),
]


@pytest.mark.parametrize("release", rig.RELEASES["sglang"])
def test_the_repairs(release, installation):
    variables = {"PYTHONPATH": ROCM_SITE, **installation.stand_in_variables("gfx1151")}
    cases = sorted(Path(__file__).parent.glob("*_cases.py"))
    assert cases
    rig.run_pytest(*cases, env=variables, card="gfx1151", hosts={"sglang": release})
