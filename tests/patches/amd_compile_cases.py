"""Real launches compiled for AMD cards. `test_tiles_compile` runs this, uninterpreted."""

from unittest import mock

import pytest
import torch

from benchmarks.amd_compile import compile_for
from rocm_boost.hardware import architectures
from rocm_boost.patches import prefill_tile, unified_tile, w4a16_tile
from tests.rig import launches as hosts
from tests.rig.boost import boosted, no_limits
from tests.rig.launches import ENCODER, TEXT, UNIFIED, VISION, W4A16

PACKED = {"lengths": [660], "heads": 16}
PAGED = {"lengths": [660], "contexts": [0], "heads": 32, "kv_heads": 8}


def check(patch, workload, arch, tile, *, fits=True, **shape):
    """The patch offers the tile if and only if the compiler makes it fit."""
    job = hosts.build(workload, **shape)
    values = f"{no_limits(patch)},{hosts.assignments(patch, tile)}"

    def launch():
        with boosted(arch=arch, enable=patch, set=values) as boost:
            with hosts.watching(workload, execute=False) as seen:
                job.run()
            return seen[0] if boost.calls(patch) else None

    assert (launch() is not None) == fits
    with mock.patch.object(architectures, "shared_memory", return_value=2**30):
        arguments = launch()
    del arguments["grid"]
    figures = compile_for(arch, hosts.kernel(workload), **arguments)
    assert (figures.shared_bytes <= architectures.shared_memory(arch)) == fits
    assert figures.loop_matrix, "no matrix instructions"


@pytest.mark.parametrize(
    ("arch", "head_dim"), [("gfx1100", 128), ("gfx1150", 64), ("gfx1151", 72), ("gfx1201", 256)]
)
def test_older_encoder_rule(arch, head_dim):
    check("prefill-tile", ENCODER, arch, {}, **PACKED, head_dim=head_dim)


@pytest.mark.parametrize("tile", prefill_tile.PACKED_TILES[1:], ids=str)
def test_older_encoder_candidates(tile):
    check("prefill-tile", ENCODER, "gfx1200", tile, **PACKED, head_dim=64)


@pytest.mark.parametrize("tile", prefill_tile.TEXT_TILES, ids=str)
def test_older_text(tile):
    check("prefill-tile", TEXT, "gfx1201", tile, **PAGED, head_dim=64)


@pytest.mark.parametrize("tile", prefill_tile.PACKED_TILES, ids=str)
def test_newest_sglang(tile):
    check("prefill-tile", VISION, "gfx1151", tile, **PACKED, head_dim=80)


@pytest.mark.parametrize("tile", unified_tile.UP_TO_128, ids=str)
def test_newest_unified(tile):
    check("unified-tile", UNIFIED, "gfx1150", tile, **PAGED, head_dim=128)


@pytest.mark.parametrize("tile", unified_tile.WIDER, ids=str)
def test_newest_unified_wide_heads(tile):
    head_dim = 512 if tile["block_m"] <= 64 else 256
    check("unified-tile", UNIFIED, "gfx1200", tile, **PAGED, head_dim=head_dim)


@pytest.mark.parametrize(
    "tile", [{"block_m": 128, "tile": 16}, {"block_m": 16, "tile": 64, "stages": 2}], ids=str
)
def test_newest_unified_tile_that_is_refused_really_is_too_large(tile):
    check("unified-tile", UNIFIED, "gfx1200", tile, fits=False, **PAGED, head_dim=512)


@pytest.mark.parametrize(
    ("tile", "fits"),
    [*((tile, True) for tile in w4a16_tile.TILES), ({"block_k": 128}, False)],
    ids=str,
)
def test_newest_w4a16(tile, fits):
    check("w4a16-tile", W4A16, "gfx1150", tile, fits=fits, m=660, n=512, k=2560, group_size=128)


def test_newest_dynamo_takes_the_proxy_for_a_triton_kernel(monkeypatch):
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)  # It asks for a GPU.
    job = hosts.build(UNIFIED, **PAGED, head_dim=64)
    args, kwargs = hosts.arguments(UNIFIED, job)
    host, graphs = hosts.module(UNIFIED), []

    def keep(graph, _inputs):
        graphs.append(graph.code)
        return lambda *_: ()

    def launcher():
        host.unified_attention(*args, **kwargs)

    with boosted(arch="gfx1150", enable="unified-tile", set=no_limits("unified-tile")) as boost:
        torch.compile(launcher, fullgraph=True, backend=keep)()
        assert (boost.calls("unified-tile"), boost.warnings) == (0, [])
    (code,) = graphs
    assert "triton_kernel_wrapper_mutation" in code
