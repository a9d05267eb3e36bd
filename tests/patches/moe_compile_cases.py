"""Each tile in vLLM's real launch, compiled for RDNA. `test_moe_tile_elsewhere` runs this."""

from unittest import mock

import pytest
import torch

from benchmarks.amd_compile import compile_for
from rocm_boost.calls.experts import routing
from rocm_boost.hardware import architectures
from rocm_boost.ops import expert_blocks
from rocm_boost.patches.moe_tile import DENSE_TILES, EMULATED_FP8_TILES, EXPERT_TILES
from tests.rig import launches, moe
from tests.rig.boost import boosted
from tests.rig.moe import NAME

RDNA3, RDNA4 = "gfx1151", "gfx1201"
CASES = [
    (kind, arch, row)
    for kind, archs, tiles in (
        ("16-bit", (RDNA3, RDNA4), EXPERT_TILES["unquantised"]),
        ("int4-zeros", (RDNA3, RDNA4), EXPERT_TILES["int4"]),
        ("fp8-blocks", (RDNA4,), EXPERT_TILES["fp8"]),
        ("fp8-blocks", (RDNA3,), EMULATED_FP8_TILES),
        ("dense", (RDNA4,), DENSE_TILES),
        ("dense", (RDNA3,), EMULATED_FP8_TILES),
    )
    for arch in archs
    for row in (*tiles.decode, *tiles.prefill)
]


@pytest.mark.parametrize(("kind", "arch", "row"), CASES, ids=str)
def test_a_tile_fits_and_has_no_spills_in_its_loop(kind, arch, row):
    if kind == "dense":
        job = moe.dense(m=608, n=512, k=2048)
    else:
        job = moe.experts(tokens=608, hidden=2048, width=256, **moe.SCHEMES[kind])
    names, seen = ("block_m", "block_n", "block_k", "group_m", "warps"), []
    values = launches.assignments(NAME, dict(zip(names, row, strict=True)))
    with (
        boosted(arch=arch, enable=NAME, set=values),
        moe.running(lambda kernel, launch, _: seen.append((kernel, launch))),
        mock.patch.object(expert_blocks.split_kernel, "run"),
    ):
        job.run()
    ((kernel, launch),) = seen
    assert moe.tile_of(launch) == (*row[:3], row[4])
    figures = compile_for(arch, kernel, **launch)
    assert figures.loop_matrix, "no matrix instructions"
    assert figures.loop_spills == 0
    assert figures.shared_bytes <= architectures.shared_memory(arch)


@pytest.mark.parametrize("arch", [RDNA3, RDNA4])
@pytest.mark.parametrize("height", [16, 32, 64])
def test_the_kernel_that_splits_blocks_has_no_spills(arch, height):
    blocks = routing.aligned(torch.zeros(608, 2), 4, 128)
    with mock.patch.object(expert_blocks.split_kernel, "run") as run:
        expert_blocks.split(*blocks, count=1216, old=128, new=height)
    args, warps = run.call_args.args, run.call_args.kwargs["num_warps"]
    assert compile_for(arch, expert_blocks.split_kernel, *args, num_warps=warps).spills == 0
