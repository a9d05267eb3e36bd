"""`gemm` inside SGLang's own layers and models."""

from pathlib import Path

import pytest
import torch

from tests import rig
from tests.rig.boost import boosted
from tests.rig.linear_layer import Linear

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_aiter_yet")]

HERE = Path(__file__).parent


def test_linear_classes_and_a_wan_block():
    # SGLang compiles its norms, which on a CPU takes a minute.
    environment = {"ROCM_BOOST_ARCH": "gfx1250", "TORCHDYNAMO_DISABLE": "1"}
    report = rig.run(HERE / "wan_program.py", env=environment, card=None, aiter=True).json
    assert not report["imported_early"]
    for kind in ("ReplicatedLinear", "ColumnParallelLinear", "RowParallelLinear"):
        error, calls = report[kind]
        assert (error < 1e-2, calls) == (True, 1), kind
    # The fused QKV, the output, cross-attention's four, and the feed-forward's two.
    widths = [3 * 64, 64, 64, 64, 64, 64, 96, 64]
    assert report["imported_after_activation"] == report["imported_before_activation"] == widths
    assert report["deactivated"] == []
    assert report["block_error"] < 2e-2


def test_the_flydsl_path_is_never_shadowed(host, aiter, monkeypatch):
    monkeypatch.setattr(host, "USE_AITER_GFX1250", True)
    monkeypatch.setattr(host, "_flydsl_linear", torch.nn.functional.linear, raising=False)
    layer = Linear(host, k=256)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")
    with boosted(arch="gfx1250", enable="gemm"):
        for through in (layer, compiled):
            for rows in (255, 256, 300):  # It takes 256 rows and more.
                layer.check(layer.input(rows), through)
    assert [call["m"] for call in aiter.calls] == [255, 255]
