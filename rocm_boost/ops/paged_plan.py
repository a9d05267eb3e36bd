"""The launches of a paged attention call. They follow from shapes alone, never from a length."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from rocm_boost.ops.attention import LOG2_E, UNBOUNDED, pair_from, safe_stages
from rocm_boost.ops.launch import Launch, check_tile, new_scratch, tile_options
from rocm_boost.ops.paged_batch import Batch
from rocm_boost.ops.paged_kernels import merge_kernel, paged_kernel
from rocm_boost.ops.paged_loads import Layout
from rocm_boost.ops.paged_steps import Shape
from rocm_boost.ops.tiles import (
    MAX_DECODE_QUERIES,
    MAX_SCRATCH_BYTES,
    AttentionTile,
    DecodeTile,
    scoring_strip,
    split_head_dim,
)

_DECODE_ROWS = 16
_MERGED_SPLITS = (8, 32, 128)
"""The merge is compiled for each of these counts."""
_MERGED_ELEMENTS = 4096
_SPARE_SPLITS = 16
"""How many times the usual splits a long sequence may take in a batch of short ones."""
_USUAL_PACK = 8
"""Columns in a pack of vLLM's keys: 16 bytes, which is one vector load."""
_NEW_TOKENS = Layout(0, 0, 0, 0, 0, 0, 1)


class Settings(NamedTuple):
    max_queries: int
    scale: float
    window: int | None
    softcap: float | None
    prefill_tile: AttentionTile
    decode_tile: DecodeTile


class Plan:
    def __init__(self, batch: Batch, settings: Settings, target: str, compute_units: int) -> None:
        """For checked tensors with dense rows, a positive scale, and something to compute."""
        self._batch, self._settings, self._target = batch, settings, target
        self._tokens, self._heads, self._dim = batch.query.shape
        self._sequences = batch.lengths.shape[0]
        self._keys, self._values = batch.caches()
        _, slots, self._kv_heads, _ = self._keys.sizes
        self._group = self._heads // self._kv_heads
        self._capacity = min(batch.page_table.shape[1] * slots, UNBOUNDED)
        self._window = min(settings.window or UNBOUNDED, UNBOUNDED)
        self._scale = (settings.softcap or settings.scale) * LOG2_E

        self.launches: list[Launch] = []
        self.scratch: Tensor | None = None
        self._longest_decode = settings.max_queries
        if settings.max_queries > MAX_DECODE_QUERIES:
            self._longest_decode = int(self._sequences > 1)  # The others in a mixed batch.
            self._add_prefill()
        if self._longest_decode:
            self._add_decode(compute_units)

    def _add_prefill(self) -> None:
        tile = self._settings.prefill_tile
        check_tile(tile, (tile.block_m, tile.block_n), tile.warps, tile.stages)
        blocks = self._tokens * self._group // tile.block_m + self._sequences
        self._add(tile, blocks * self._kv_heads, blocks, None, (1, 1))

    def _add_decode(self, compute_units: int) -> None:
        block_n, warps, stages, per_unit, waves_per_eu = tile = self._settings.decode_tile
        check_tile(tile, (block_n,), warps, min(stages, per_unit))
        blocks = -(-self._longest_decode * self._group // _DECODE_ROWS)
        programs = self._sequences * self._kv_heads * blocks
        rows = self._sequences * self._longest_decode * self._heads
        floats = rows * ((self._dim + 5) // 4 * 4)  # As the kernels' `partial_width`.
        in_sight = -(-min(self._capacity, self._window + self._longest_decode) // block_n) + 1
        limit = min(_MERGED_SPLITS[-1], MAX_SCRATCH_BYTES // (4 * floats), in_sight)
        wanted = compute_units * per_unit
        usual = max(1, min(limit, wanted // programs))
        most = max(usual, min(limit, _SPARE_SPLITS * wanted // programs, _MERGED_SPLITS[0]))
        self.scratch = new_scratch(floats * most if most > 1 else 1, self._batch.query.device)
        whole = AttentionTile(_DECODE_ROWS, block_n, warps, stages, waves_per_eu)
        self._add(whole, programs * most, blocks, self.scratch, (usual, most))
        if most > 1:
            self._add_merge(rows, usual, most)

    def _add_merge(self, rows: int, usual: int, most: int) -> None:
        out, starts, lengths, *_ = self._batch
        splits = min(count for count in _MERGED_SPLITS if count >= most)
        width = min(_MERGED_ELEMENTS // splits, 1 << (self._dim - 1).bit_length())
        args = (
            *(out, starts, lengths, self.scratch, *out.stride()[:2]),
            *(self._tokens, self._capacity, self._heads, self._window),
            *(int(self._batch.new_keys is not None), self._longest_decode),
            *(usual, most, self._settings.decode_tile.block_n, self._scale),
            *(self._dim, splits, width),
        )
        options = {"num_warps": max(1, splits * width // 1024)}
        self.launches.append(Launch(merge_kernel, rows * -(-self._dim // width), args, options))

    def _add(
        self,
        tile: AttentionTile,
        programs: int,
        blocks: int,
        scratch: Tensor | None,
        splits: tuple[int, int],
    ) -> None:
        batch, keys, values, dim = self._batch, self._keys, self._values, self._dim
        strides = [*batch.query.stride()[:2], *batch.out.stride()[:2]]
        strides += (keys.page_stride, keys.head_stride, values.page_stride, values.head_stride)
        for new in (batch.new_keys, batch.new_values):
            strides += (0, 0) if new is None else new.stride()[:2]
        align = math.gcd(8, dim, *strides)
        main, tail = split_head_dim(dim)
        shape = Shape(
            *(dim, main, tail, scoring_strip(self._target, dim, tile.block_m), self._group),
            *(tile.block_m, tile.block_n, pair_from(self._target, tile.warps, tile.block_n)),
            batch.sinks is not None,
        )
        softcap = self._settings.softcap
        # Several warps would need more barriers to share keys that are loaded by pack.
        by_pack = tile.warps == 1 and keys.layout.columns_in_pack == _USUAL_PACK
        args = (
            *(*batch, scratch, *(stride // align for stride in strides)),
            *(batch.page_table.stride(0), self._tokens, self._capacity, self._sequences, blocks),
            *(self._kv_heads, self._window, self._longest_decode, *splits, self._scale),
            2 * LOG2_E * self._settings.scale / softcap if softcap else None,
            *(align, keys.layout._replace(by_pack=by_pack), values.layout, _NEW_TOKENS, shape),
        )
        stages = safe_stages(self._target, tile.stages, tail)
        options = tile_options(self._target, tile.warps, stages, tile.waves_per_eu)
        self.launches.append(Launch(paged_kernel, programs, args, options))
