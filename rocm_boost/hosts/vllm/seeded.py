"""Launches of vLLM's kernels on seeded tensors. Paged ones get a small cache of their own."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rocm_boost.calls.launch import batches
from rocm_boost.calls.launch.call import Launch
from rocm_boost.hosts.vllm.awq_limits import KERNEL_MODULE

if TYPE_CHECKING:
    from rocm_boost.calls.seeds import Seeds


def _named(prefix: str, *axes: object) -> tuple[str, ...]:
    return tuple(f"{prefix}{axis}" for axis in axes)


TEXT_PREFILL_STRIDES = {
    **{
        name: _named(f"stride_{name[0].lower()}", "bs", "h", "d") for name in ("Q", "K", "V", "Out")
    },
    "K_cache": _named("stride_k_cache_", "bs", "h", "d", "bl", "x"),
    "V_cache": _named("stride_v_cache_", "bs", "h", "d", "bl"),
    "B_Loc": _named("stride_b_loc_", "b", "s"),
}
UNIFIED_STRIDES = {
    "query_ptr": _named("query_stride_", 0, 1),
    "output_ptr": _named("output_stride_", 0, 1),
    "key_cache_ptr": _named("stride_k_cache_", 0, 1, 2, 3),
    "value_cache_ptr": _named("stride_v_cache_", 0, 1, 2, 3),
    "block_tables_ptr": ("block_table_stride",),
}
W4A16_STRIDES = {"a_ptr": ("stride_am",), "b_ptr": ("stride_bn",)}
_PER_SEQUENCE = ("per_seq_causal_ptr", "mm_prefix_range_ptr", "rswa_prefix_lens_ptr")


def text_prefill(launch: Launch, sizes: Mapping[str, int], seeds: Seeds) -> Launch:
    counts = batches.lengths(sizes)
    totals, heads = batches.with_contexts(counts), launch["Q"].size(1)
    table, pages = batches.page_table(seeds, launch["B_Loc"], totals, launch["V_cache"].size(3))
    values = {
        **{name: seeds.with_rows(launch[name], sizes["tokens"]) for name in ("K", "V", "Out")},
        **{name: seeds.with_rows(launch[name], pages) for name in ("K_cache", "V_cache")},
        "Q": seeds.queries(launch["Q"], sizes["tokens"], launch["sm_scale"]),
        "B_Loc": table,
        "B_Start_Loc": seeds.integers(batches.starts(counts), launch["B_Start_Loc"]),
        "B_Seqlen": seeds.integers(totals, launch["B_Seqlen"]),
    }

    def grid(arguments: Mapping[str, Any]) -> tuple[int, ...]:
        return len(counts), heads, -(-counts[0] // arguments["BLOCK_M"])

    return launch.replacing(values, grid)


def unified(launch: Launch, sizes: Mapping[str, int], seeds: Seeds) -> Launch:
    counts, cache = batches.lengths(sizes), launch["key_cache_ptr"]
    totals = batches.with_contexts(counts)
    table, pages = batches.page_table(seeds, launch["block_tables_ptr"], totals, cache.size(1))
    values: dict[str, Any] = {
        **{n: seeds.with_rows(launch[n], pages) for n in ("key_cache_ptr", "value_cache_ptr")},
        "query_ptr": seeds.queries(launch["query_ptr"], sizes["tokens"], launch["scale"]),
        "output_ptr": seeds.with_rows(launch["output_ptr"], sizes["tokens"]),
        "block_tables_ptr": table,
        "query_start_len_ptr": seeds.integers(
            batches.starts(counts), launch["query_start_len_ptr"]
        ),
        "seq_lens_ptr": seeds.integers(totals, launch["seq_lens_ptr"]),
        "num_seqs": len(counts),
    }
    for name in _PER_SEQUENCE:  # Settings and not data, so each sequence takes the first one's.
        if (rows := launch.get(name)) is not None:
            values[name] = rows[[0] * len(counts)]
    grid = (sizes["tokens"] // launch["BLOCK_Q"] + len(counts), cache.size(2))
    return launch.replacing(values, grid)


def w4a16(launch: Launch, sizes: Mapping[str, int], seeds: Seeds) -> Launch:
    m = sizes["m"]
    values: dict[str, Any] = {
        **{name: seeds.with_rows(launch[name], m) for name in ("a_ptr", "c_ptr")},
        **{name: seeds.like(launch[name]) for name in ("b_ptr", "zp_ptr")},
        "scales_ptr": seeds.like(launch["scales_ptr"], std=0.2 * launch["K"] ** -0.5),
        "M": m,
    }
    if "stride_sn" in launch.positions:  # One stride serves the scales and the zero points.
        values["stride_sn"] = values["scales_ptr"].stride(0)
    if launch.get("HAS_SCALE_ZP_CARRIER"):  # The kernel then reads both from this one tensor.
        pack = sys.modules[KERNEL_MODULE].pack_scale_zp_carrier
        values["scale_zp_carrier_ptr"] = pack(values["scales_ptr"], values["zp_ptr"])
    return launch.replacing(values, (-(-m // launch["BLOCK_M"]), launch.grid[1]))
