"""Seeded launches of the hosts' own kernels: right at any size, on no tensor of the program's."""

from unittest import mock

import pytest
import torch

from rocm_boost.bench.workloads import reference
from rocm_boost.tuning import trial
from tests.rig import launches
from tests.rig.boost import boosted
from tests.rig.launches import ENCODER, TEXT, UNIFIED, VISION, W4A16
from tests.rig.stand_in_gpu import stand_in_gpu

pytestmark = pytest.mark.slow
HEADS = {"heads": 2, "head_dim": 32}
PAGED = {"lengths": [70, 9], "contexts": [20, 0], "kv_heads": 1, **HEADS}
BATCHES = [
    {"longest": 70, "tokens": 79, "sequences": 2},
    {"longest": 66, "tokens": 66, "sequences": 1},
    {"longest": 40, "tokens": 130, "sequences": 4},
]


def packed(launch):
    counts = launch["B_Seqlen"].tolist()
    return reference.packed_attention(*launch.pick("QKV"), counts, counts, causal=False)


def cached(caches, table, totals):
    """Each sequence's tokens end to end, from caches of `[pages, page, heads, head_dim]`."""
    rows = list(zip(table.long(), totals, strict=True))
    return [[cache[row].flatten(0, 1)[:total] for row, total in rows] for cache in caches]


def text(launch):
    counts, totals = launch["B_Start_Loc"].diff().tolist(), launch["B_Seqlen"].tolist()
    caches = (
        launch["K_cache"].permute(0, 3, 1, 2, 4).flatten(3),
        launch["V_cache"].permute(0, 3, 1, 2),
    )
    contexts = [total - count for total, count in zip(totals, counts, strict=True)]
    key, value = (
        torch.cat([part for pair in zip(old, new.split(counts), strict=True) for part in pair])
        for old, new in zip(
            cached(caches, launch["B_Loc"], contexts), launch.pick("KV"), strict=True
        )
    )
    return reference.packed_attention(launch["Q"], key, value, counts, totals, causal=True)


def unified(launch):
    counts, totals = launch["query_start_len_ptr"].diff().tolist(), launch["seq_lens_ptr"].tolist()
    caches = launch.pick(("key_cache_ptr", "value_cache_ptr"))
    key, value = map(torch.cat, cached(caches, launch["block_tables_ptr"], totals))
    return reference.packed_attention(launch["query_ptr"], key, value, counts, totals, causal=True)


def w4a16(launch):
    shifts = 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])
    nibbles = (launch["b_ptr"][..., None] >> shifts & 15).flatten(1) - 8
    scales = launch["scales_ptr"].double().repeat_interleave(launch["group_size"], 1)
    return reference.linear(launch["a_ptr"], nibbles * scales)


KERNELS = {
    ENCODER: ({"lengths": [70, 9], **HEADS}, BATCHES, packed),
    VISION: ({"lengths": [70, 9], **HEADS}, BATCHES, packed),
    TEXT: (PAGED, BATCHES, text),
    UNIFIED: (PAGED, BATCHES, unified),
    W4A16: ({"m": 130, "n": 64, "k": 256, "group_size": 64}, [{"m": 130}, {"m": 257}], w4a16),
}


def tensors(launch):
    return [t for t in (*launch.args, *launch.kwargs.values()) if isinstance(t, torch.Tensor)]


def offered_to_the_trial(job):
    with stand_in_gpu("gfx1101"), boosted(), mock.patch.object(trial, "run") as run:
        job.run()
    return run.call_args.args[1]


@pytest.mark.parametrize("workload", KERNELS)
def test_core_a_seeded_launch_is_right_and_has_data_of_its_own(workload):
    shape, all_sizes, expected = KERNELS[workload]
    live = offered_to_the_trial(launches.build(workload, dtype="float16", **shape))
    data = [tensor for tensor in tensors(live) if tensor.ndim]
    for tensor in data:  # Whatever is read or written here will show.
        tensor.fill_(torch.nan if tensor.is_floating_point() else 2**30)
    state = torch.get_rng_state()
    for sizes in all_sizes:
        seeded, again = live.seeded(sizes).on_scratch_output(), live.seeded(sizes)
        seeded.stock()
        launches.assert_close(seeded.output(None), expected(seeded))
        assert seeded.output(None).size(0) == sizes.get("tokens", sizes.get("m"))
        assert all(map(torch.equal, seeded.inputs(), again.inputs()))
    assert all((t.isnan() if t.is_floating_point() else t == 2**30).all() for t in data)
    assert torch.equal(torch.get_rng_state(), state)
