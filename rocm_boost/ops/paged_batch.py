"""The tensors of a paged attention call, and what the kernels ask of them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from rocm_boost.ops.attention_checks import MIN_HEAD_DIM, check_spans
from rocm_boost.ops.launch import check_operands
from rocm_boost.ops.paged_loads import Layout

MAX_HEAD_DIM = 512


class Cache(NamedTuple):
    """The keys or the values of a cache, whatever the order of its dimensions."""

    sizes: tuple[int, int, int, int]
    """Pages, slots in a page, heads and head dim."""
    page_stride: int
    head_stride: int
    layout: Layout


class Batch(NamedTuple):
    """In the order of the kernels' arguments."""

    out: Tensor
    starts: Tensor
    lengths: Tensor
    page_table: Tensor
    query: Tensor
    key_cache: Tensor
    value_cache: Tensor
    new_keys: Tensor | None
    new_values: Tensor | None
    sinks: Tensor | None

    def caches(self) -> tuple[Cache, Cache]:
        keys, values = self.key_cache, self.value_cache
        if keys.ndim == 4:
            return _token_major(keys), _token_major(values)
        return _packed_keys(keys), _transposed_values(values)

    def check(self) -> None:
        """Raises ValueError with the cause."""
        query, device = self.query, self.query.device
        halves = ("query", "key_cache", "value_cache", "out", "new_keys", "new_values")
        check_operands(**{name: getattr(self, name) for name in halves})
        if query.ndim != 3 or not MIN_HEAD_DIM <= query.shape[2] <= MAX_HEAD_DIM:
            raise ValueError(
                f"query must be [tokens, heads, head_dim], with a head dim from {MIN_HEAD_DIM} "
                f"to {MAX_HEAD_DIM}, not {tuple(query.shape)}"
            )
        _expect_shape("out", self.out, query.shape)
        self._check_new_tokens(self._check_caches())
        check_spans("starts", self.starts, "lengths", self.lengths, device)
        _expect_shape("starts", self.starts, (self.lengths.shape[0] + 1,))
        table = self.page_table
        if table.dtype not in (torch.int32, torch.int64) or table.device != device:
            raise ValueError(f"page_table must be an int32 or int64 tensor on {device}")
        if table.ndim != 2 or table.shape[0] < self.lengths.shape[0]:
            raise ValueError(f"page_table needs a row for each sequence, not {tuple(table.shape)}")
        if self.sinks is not None:
            _expect_shape("sinks", self.sinks, query.shape[1:2])
            if not self.sinks.is_floating_point() or self.sinks.device != device:
                raise ValueError(f"sinks must be a floating-point tensor on {device}")

    def _check_caches(self) -> int:
        """Returns the count of key heads."""
        if (self.key_cache.ndim, self.value_cache.ndim) not in ((4, 4), (5, 4), (5, 5)):
            problem = "these are not the dimensions of a paged cache"
        else:
            keys, values = self.caches()
            _, slots, kv_heads, head_dim = keys.sizes
            if keys.sizes != values.sizes:
                problem = "keys and values must agree in pages, slots, heads and head dim"
            elif head_dim != self.query.shape[2]:
                problem = "the cache and the query must have one head dim"
            elif not (slots and kv_heads) or self.query.shape[1] % kv_heads:
                problem = "a page needs slots, and the query's heads a multiple of the cache's"
            else:
                return kv_heads
        raise ValueError(
            f"{problem}: got query {tuple(self.query.shape)}, key_cache "
            f"{tuple(self.key_cache.shape)} and value_cache {tuple(self.value_cache.shape)}"
        )

    def _check_new_tokens(self, kv_heads: int) -> None:
        if (self.new_keys is None) != (self.new_values is None):
            raise ValueError("new_keys and new_values must be given together")
        tokens, _, head_dim = self.query.shape
        for name, tensor in (("new_keys", self.new_keys), ("new_values", self.new_values)):
            if tensor is not None:
                _expect_shape(name, tensor, (tokens, kv_heads, head_dim))


def _expect_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}")


def _token_major(cache: Tensor) -> Cache:
    (pages, slots, heads, dim), (page, slot, head, column) = cache.shape, cache.stride()
    return Cache((pages, slots, heads, dim), page, head, Layout(slots, 0, 0, slot, 0, 0, column))


def _packed_keys(cache: Tensor) -> Cache:
    pages, heads, packs, slots, in_pack = cache.shape
    page, head, pack, slot, column = cache.stride()
    layout = Layout(slots, 0, 0, slot, in_pack, pack, column)
    return Cache((pages, slots, heads, packs * in_pack), page, head, layout)


def _transposed_values(cache: Tensor) -> Cache:
    if cache.ndim == 4:
        return _token_major(cache.permute(0, 3, 1, 2))
    pages, heads, packs, dim, in_pack = cache.shape
    page, head, pack, column, slot = cache.stride()
    layout = Layout(packs * in_pack, in_pack, pack, slot, 0, 0, column)
    return Cache((pages, packs * in_pack, heads, dim), page, head, layout)
