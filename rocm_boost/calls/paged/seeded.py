"""A seeded batch with a small cache of its own, in the layout of a program's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rocm_boost.calls.launch import batches
from rocm_boost.calls.paged.arguments import Arguments, Names
from rocm_boost.calls.paged.spec import SEEDED_CACHE_BYTES
from rocm_boost.calls.seeds import Seeds
from rocm_boost.tuning.conditions import is_replayed

_USUAL_EXPECTED_KEYS = 32768
_MOST_EXPECTED_KEYS = 2**20
"""In a whole batch. vLLM's HIP kernel takes scratch memory for every key that it is told of."""
_ALIGNMENT = 16


def arguments(
    given: Arguments, names: Names, sizes: Mapping[str, int], scale: float | None
) -> dict[str, Any]:
    """All that `names` lists, at a spec's `seeded_sizes`."""
    query, keys, table = given[names.query], given[names.key_cache], given[names.page_table]
    seeds, counts, tokens = Seeds(query.device), batches.lengths(sizes), sizes["tokens"]
    # From all of the context down to half of it, so that sequences end anywhere in a page.
    lengths = [n + sizes["context"] * (194 - i * 37 % 97) // 194 for i, n in enumerate(counts)]
    lengths[0] = counts[0] + sizes["first_context"]
    # A graph is captured for more keys than it meets, and its idle programs take time.
    expected = max(given[names.max_keys], _USUAL_EXPECTED_KEYS if is_replayed() else 0)
    max_keys = max(*lengths, min(expected, _MOST_EXPECTED_KEYS // len(counts)))

    slots, values = keys.size(3 if keys.ndim == 5 else 1), given[names.value_cache]
    *firsts, needed = batches.starts([-(-length // slots) for length in lengths])
    pages = max(2, min(needed, SEEDED_CACHE_BYTES // _page_bytes(seeds, keys, values)))
    # Kernels read the table a whole tile at a time, and are compiled for its rows' alignment.
    width = (max_keys + batches.WIDEST_TILE) // slots + 1
    width += (table.stride(0) - width) % _ALIGNMENT
    columns = torch.arange(width, device=query.device)
    places = (seeds.integers(firsts, columns)[:, None] + columns) % pages

    key_cache, value_cache = _caches(seeds, keys, values, pages)
    for seeded, live in ((key_cache, keys), (value_cache, values)):
        # On AMD, Triton compiles other code for a tensor over 2 GiB. It asks this method first.
        vars(seeded)["ptr_range"] = getattr(live, "ptr_range", live.untyped_storage().nbytes)
    by_token = (names.out, names.new_keys, names.new_values)
    return {
        **{n: seeds.with_rows(given[n], tokens) for n in by_token if given.get(n) is not None},
        names.query: seeds.queries(query, tokens, scale or query.size(2) ** -0.5),
        names.key_cache: key_cache,
        names.value_cache: value_cache,
        names.page_table: seeds.shuffled(pages)[places].to(table.dtype),
        names.starts: seeds.integers(batches.starts(counts), given[names.starts]),
        names.lengths: seeds.integers(lengths, given[names.lengths]),
        names.max_queries: counts[0],
        names.max_keys: max_keys,
    }


def _page_bytes(seeds: Seeds, keys: Tensor, values: Tensor) -> int:
    """What each further page of a seeded cache takes, gaps included."""

    def total(pages: int) -> int:
        storages = [cache.untyped_storage() for cache in _caches(seeds, keys, values, pages)]
        return sum({each.data_ptr(): each.nbytes() for each in storages}.values())

    return max(1, total(3) - total(2))


def _caches(seeds: Seeds, keys: Tensor, values: Tensor, pages: int) -> tuple[Tensor, Tensor]:
    """Keys and values that fill each other's gaps do so here too, which halves the memory."""
    page_stride, apart = keys.stride(0), (values.data_ptr() - keys.data_ptr()) // keys.itemsize
    if not 0 < apart < page_stride == values.stride(0) == 2 * keys.shape[1:].numel():
        return seeds.with_rows(keys, pages), seeds.with_rows(values, pages)
    both = seeds.like(keys.new_empty(0), ((pages + 1) * page_stride,))
    return (
        both.as_strided((pages, *keys.shape[1:]), keys.stride()),
        both.as_strided((pages, *values.shape[1:]), values.stride(), apart),
    )
