"""What vLLM's own profiling counts for `paged-attention`."""

import weakref

import pytest
import torch
from vllm.utils import mem_utils

from rocm_boost.ops.tiles import MAX_SCRATCH_BYTES
from tests.rig.boost import boosted


@pytest.fixture
def allocator(monkeypatch):
    """Gives the CPU the peak statistic of a GPU's allocator, for `torch.empty` alone."""
    stats, empty = {"current": 0, "peak": 0}, torch.empty

    def change(size):
        stats["current"] += size
        stats["peak"] = max(stats["peak"], stats["current"])

    def counted(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        change(tensor.nbytes)
        weakref.finalize(tensor, change, -tensor.nbytes)
        return tensor

    for query in ("empty_cache", "memory_reserved"):
        monkeypatch.setattr(torch.accelerator, query, lambda *_: 0)
    answers = {
        "reset_peak_memory_stats": lambda *_: stats.update(peak=stats["current"]),
        "memory_stats": lambda *_: {f"allocated_bytes.all.{k}": v for k, v in stats.items()},
    }
    for query, answer in answers.items():
        monkeypatch.setattr(torch.accelerator, query, answer)
    monkeypatch.setattr(mem_utils, "device_memory_info", lambda *_: (2**30, 2**31))
    monkeypatch.setattr(torch, "empty", counted)
    return stats


@pytest.mark.parametrize(
    ("settings", "copies"),
    [
        ({"arch": "gfx1151"}, 2),
        ({"arch": "gfx942", "enable": "paged-attention"}, 2),
        ({"arch": "gfx942"}, 0),
        ({"arch": "gfx1151", "disable": "paged-attention"}, 0),
        ({"arch": "gfx1151", "disable": "memory-reserve"}, 0),
    ],
    ids=str,
)
def test_vllm_counts_the_scratch_only_where_our_kernels_may_run(allocator, settings, copies):
    baseline = mem_utils.MemorySnapshot(device="cpu")
    with boosted(**settings) as boost, mem_utils.memory_profiling(baseline) as result:
        torch.empty(1000, dtype=torch.uint8)
    assert result.non_kv_cache_memory == 1000 + copies * MAX_SCRATCH_BYTES
    assert (allocator["current"], boost.warnings) == (0, [])
