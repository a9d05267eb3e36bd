"""Causal attention of a server's batch over its paged cache: decode, prefill, or both at once."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from rocm_boost.hardware import devices
from rocm_boost.hardware.devices import kernel_target
from rocm_boost.ops.attention import with_dense_rows
from rocm_boost.ops.launch import LaunchCache
from rocm_boost.ops.paged_batch import Batch
from rocm_boost.ops.paged_plan import Plan, Settings
from rocm_boost.ops.tiles import AttentionTile, DecodeTile, decode_tiles, prefill_tiles

_USUAL_COMPUTE_UNITS = 16
"""For a device that does not say, such as the CPU."""
_launches = LaunchCache()


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    starts: Tensor,
    lengths: Tensor,
    max_queries: int,
    *,
    out: Tensor | None = None,
    new_keys: Tensor | None = None,
    new_values: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    prefill_tile: AttentionTile | None = None,
    decode_tile: DecodeTile | None = None,
) -> Tensor:
    """Attention of a `[tokens, heads, head_dim]` query. docs/kernels.md has the cache's layouts.

    Sequence i has the queries from `starts[i]` to `starts[i + 1]`, at most `max_queries` of them.
    They are the last of its `lengths[i]` tokens, whose pages `page_table[i]` lists. Rows outside
    every sequence keep what `out` held, or are zero without it. Nothing waits for the GPU.
    """
    if out is None:
        out = torch.zeros_like(query)
    rest = (starts, lengths, page_table, query, key_cache, value_cache, new_keys, new_values, sinks)
    if torch.compiler.is_compiling():
        tiles = (list(prefill_tile or ()), list(decode_tile or ()))
        _paged_op(out, *rest, max_queries, scale, window, softcap, *tiles)
    else:
        _run(Batch(out, *rest), max_queries, scale, window, softcap, prefill_tile, decode_tile)
    return out


def _run(
    batch: Batch,
    max_queries: int,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    prefill_tile: AttentionTile | None,
    decode_tile: DecodeTile | None,
) -> None:
    scale = scale if scale is None else float(scale)
    given = (max_queries, scale, window, softcap, prefill_tile, decode_tile)
    if _launches.repeat(given, batch):
        return
    batch.check()
    if max_queries < 0:
        raise ValueError(f"max_queries must not be negative, but is {max_queries}")
    for name, value in (("scale", scale), ("window", window), ("softcap", softcap)):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be None or positive and finite, not {value}")
    if not (max_queries and batch.query.numel() and batch.lengths.numel()):
        return
    head_dim, device_index = batch.query.shape[2], batch.query.get_device()
    target = kernel_target(device_index)
    settings = Settings(
        int(max_queries),
        scale or head_dim**-0.5,
        window and int(window),
        softcap and float(softcap),
        prefill_tile or prefill_tiles(target, head_dim)[0],
        decode_tile or decode_tiles(target, head_dim)[0],
    )
    copies = {
        name: with_dense_rows(tensor)
        for name, tensor in batch._asdict().items()
        if tensor is not None and not name.endswith("_cache")
    }
    compute_units = devices.get(device_index).compute_units or _USUAL_COMPUTE_UNITS
    plan = Plan(batch._replace(**copies), settings, target, compute_units)
    _launches.run(plan.launches, given, batch, plan.scratch)
    if copies["out"] is not batch.out:
        batch.out.copy_(copies["out"])


@torch.library.custom_op("rocm_boost::paged_attention", mutates_args=("out",))
def _paged_op(
    out: Tensor,
    starts: Tensor,
    lengths: Tensor,
    page_table: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    new_keys: Tensor | None,
    new_values: Tensor | None,
    sinks: Tensor | None,
    max_queries: int,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    prefill_tile: list[int],
    decode_tile: list[int],
) -> None:
    """What torch.compile sees. Eager calls skip its dispatch cost."""
    caches = (key_cache, value_cache, new_keys, new_values)
    _run(
        Batch(out, starts, lengths, page_table, query, *caches, sinks),
        *(max_queries, scale, window, softcap),
        AttentionTile(*prefill_tile) if prefill_tile else None,
        DecodeTile(*decode_tile) if decode_tile else None,
    )
