"""Every candidate tile of every retiled kernel against float64, compiled where there is a GPU.

`-k core` takes each tile once and each case once, for where compilations are dear.
"""

import pytest

from rocm_boost.patches import prefill_tile, unified_tile, w4a16_tile
from tests.rig import launches as hosts
from tests.rig.boost import boosted, no_limits
from tests.rig.launches import ENCODER, TEXT, UNIFIED, VISION, W4A16

pytestmark = pytest.mark.slow

PACKED = {"lengths": [133, 1, 33], "heads": 1, "head_dim": 32}
PAGED = {"lengths": [70, 1, 19], "contexts": [0, 45, 37], "heads": 1, "kv_heads": 1, "head_dim": 32}
SEVEN = {"heads": 7, "kv_heads": 1}

# A window shorter than a tile leaves some rows with no key in a whole tile.
ENCODER_CASES = {
    "seven_heads": PACKED | SEVEN | {"lengths": [40, 9], "head_dim": 72},
    "short_window": PACKED | {"window": 5},
    "causal": PACKED | {"causal": True},
    "causal_window": PACKED | {"causal": True, "window": 40, "dtype": "float16"},
}
VISION_CASES = {"ragged": PACKED | {"head_dim": 80}, "fp16": PACKED | {"dtype": "float16"}}
TEXT_CASES = {
    "seven_heads": PAGED | SEVEN | {"lengths": [35], "contexts": [21]},
    "short_window": PAGED | {"window": 5, "head_dim": 80},
    "long_window": PAGED | {"window": 40, "dtype": "float16", "lengths": [131, 1, 19]},
}
UNIFIED_CASES = {
    "seven_heads": PAGED | SEVEN | {"lengths": [41, 1, 19]},
    "short_window": PAGED | {"window": 5, "heads": 4, "kv_heads": 2, "head_dim": 80},
    "long_window": PAGED | SEVEN | {"window": 40, "dtype": "float16", "lengths": [23, 1, 19]},
}
W4A16_CASES = {
    "groups_of_128": {"m": 131, "n": 264, "k": 256, "group_size": 128},
    "groups_of_64_zeros": {"m": 70, "n": 72, "k": 192, "group_size": 64, "zero_points": True},
    "groups_of_32_zeros": {"m": 70, "n": 72, "k": 96, "group_size": 32, "zero_points": True},
    "groups_of_32_fp16": {"m": 70, "n": 72, "k": 96, "group_size": 32, "dtype": "float16"},
}


def every(tiles, cases):
    for row, tile in enumerate(tiles):
        for column, (name, case) in enumerate(cases.items()):
            core = row % len(cases) == column or column % len(tiles) == row
            title = "x".join(map(str, tile.values())) + f"-{name}" + "-core" * core
            yield pytest.param(tile, case, id=title)


def run_with(patch, workload, tile, case, device):
    """The launch that ran, once its result has been checked."""
    job = hosts.build(workload, device, **case)
    values = f"{no_limits(patch)},{hosts.assignments(patch, tile)}"
    with boosted(arch="gfx1150", enable=patch, set=values) as boost:
        with hosts.watching(workload) as seen:
            hosts.assert_close(job.run(), job.reference())
        assert boost.warnings == []
    (launch,) = seen
    return launch


def check_narrowed(workload, tile, case, device):
    stock = hosts.dry_run(workload, hosts.build(workload, device, **case).run)
    launch = run_with("prefill-tile", workload, tile, case, device)
    for name, cap in tile.items():
        argument = "BLOCK_SIZE" if name == "cache_block" else name.upper()
        assert launch[argument] == min(cap, stock[argument])


@pytest.mark.parametrize(("tile", "case"), list(every(prefill_tile.PACKED_TILES, ENCODER_CASES)))
def test_vllm_encoder(tile, case, device):
    check_narrowed(ENCODER, tile, case, device)


@pytest.mark.parametrize(("tile", "case"), list(every(prefill_tile.PACKED_TILES, VISION_CASES)))
def test_sglang_vision(tile, case, device):
    check_narrowed(VISION, tile, case, device)


SHORT_AND_WIDE = {"block_m": 16, "block_n": 32, "cache_block": 32}


@pytest.mark.parametrize(
    ("tile", "case"), list(every([*prefill_tile.TEXT_TILES, SHORT_AND_WIDE], TEXT_CASES))
)
def test_vllm_text(tile, case, device):
    check_narrowed(TEXT, tile, case, device)


@pytest.mark.parametrize(
    ("tile", "case"), list(every(unified_tile.UP_TO_128 + unified_tile.WIDER, UNIFIED_CASES))
)
def test_vllm_unified(tile, case, device):
    launch = run_with("unified-tile", UNIFIED, tile, case, device)
    ran = [launch[name] for name in ("BLOCK_M", "TILE_SIZE", "num_warps", "num_stages")]
    assert ran == [tile[name] for name in ("block_m", "tile", "warps", "stages")]


@pytest.mark.parametrize(("tile", "case"), list(every(w4a16_tile.TILES, W4A16_CASES)))
def test_vllm_w4a16(tile, case, device):
    tile = tile | {"block_k": min(tile["block_k"], case["group_size"])}
    launch = run_with("w4a16-tile", W4A16, tile, case, device)
    ran = [launch[name] for name in ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps")]
    assert ran == [tile[name] for name in ("block_m", "block_n", "block_k", "warps")]
