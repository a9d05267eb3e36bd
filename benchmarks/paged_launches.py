"""What a server's step of paged attention would launch on an AMD GPU that need not be here."""

from __future__ import annotations

import torch

from rocm_boost.hardware import architectures
from rocm_boost.ops import tiles
from rocm_boost.ops.launch import Launch
from rocm_boost.ops.paged_batch import Batch
from rocm_boost.ops.paged_plan import Plan, Settings

LAYOUTS = ("packed", "token-major", "interleaved")
"""The first is that of vLLM's `ROCM_ATTN`, which also passes a step's new tokens, and the second
that of its `TRITON_ATTN`."""
_COMPUTE_UNITS = 20
_SERVER_CACHE_BYTES = 2**33
"""From 2 GiB Triton compiles another variant, which is the one that a server runs."""


def paged_launches(
    arch: str,
    dim: int,
    layout: str,
    *,
    queries: int,
    tile: tiles.AttentionTile | tiles.DecodeTile | None = None,
    dtype: torch.dtype = torch.bfloat16,
    sequences: int = 1,
    length: int = 32768,
    kv_heads: int = 8,
    group: int = 4,
    page: int = 16,
    window: int | None = None,
    softcap: float | None = None,
    sinks: bool = False,
    cache_bytes: int = _SERVER_CACHE_BYTES,
) -> list[Launch]:
    """Each sequence has so many `queries`. No tensor has any memory."""

    def empty(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    pages = cache_bytes // (2 * page * kv_heads * dim * dtype.itemsize)
    query, out = (empty(sequences * queries, kv_heads * group, dim) for _ in range(2))
    keys, values = empty(pages, 2, page, kv_heads, dim).unbind(1)
    new = None
    if layout != "token-major":
        keys = keys.view(pages, kv_heads, dim // 8, page, 8)
    if layout == "packed":
        values = values.view(pages, kv_heads, dim, page)
        new = empty(len(query), kv_heads, dim)
    elif layout == "interleaved":
        values = values.view(pages, kv_heads, page // 8, dim, 8)
    starts, lengths = (empty(count, dtype=torch.int32) for count in (sequences + 1, sequences))
    table = empty(sequences, -(-length // page), dtype=torch.int32)
    sink_scores = empty(kv_heads * group, dtype=torch.float32) if sinks else None
    batch = Batch(out, starts, lengths, table, query, keys, values, new, new, sink_scores)

    family = architectures.family(arch) or ""
    prefill, decode = tiles.prefill_tiles(family, dim)[0], tiles.decode_tiles(family, dim)[0]
    if isinstance(tile, tiles.DecodeTile):
        decode = tile
    else:
        prefill = tile or prefill
    settings = Settings(queries, dim**-0.5, window, softcap, prefill, decode)
    return Plan(batch, settings, family, _COMPUTE_UNITS).launches
