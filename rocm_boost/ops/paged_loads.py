"""Loads tiles of keys and values, from a paged cache or from a step's new tokens.

A *source* is `(keys, values, table)`. Keys and values are each an address and a stride: between
pages, or between tokens where `table` is None. `bounds` are the first key that may be read and the
end of them, or None for a tile that lies within them.
"""

# Triton reads annotations as instructions to its compiler, so most arguments must have none.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from typing import NamedTuple

import triton
import triton.language as tl

from rocm_boost.ops import softmax


class Layout(NamedTuple):
    """Where one head's elements lie in a page. Slots and columns each come in packs."""

    page: int
    """Slots in a page, or 0 for tokens that lie in no page."""
    slots_in_pack: int
    slot_pack_stride: int
    slot_stride: int
    columns_in_pack: int
    column_pack_stride: int
    column_stride: int
    by_pack: bool = False
    """Whether keys are loaded a pack of columns at a time, as they lie in memory."""


@triton.jit
def _offsets(index, IN_PACK: tl.constexpr, PACK_STRIDE: tl.constexpr, STRIDE: tl.constexpr):
    """A pack of 0 holds them all."""
    if IN_PACK:
        offsets = index // IN_PACK * PACK_STRIDE + index % IN_PACK * STRIDE
    else:
        offsets = index * STRIDE
    return offsets


@triton.jit
def _in_row(columns, L: tl.constexpr):
    return _offsets(columns, L.columns_in_pack, L.column_pack_stride, L.column_stride)


@triton.jit
def _addresses(tensor, table, first, rows, in_row, bounds, L: tl.constexpr, S: tl.constexpr):
    """Rows out of bounds get addresses that are safe to read: a mask would stop vector loads."""
    base, stride = tensor
    if L.page == 0:
        if bounds is not None:
            rows = tl.minimum(rows, bounds[1] - 1 - first)
        addresses = base + tl.cast(first, tl.int64) * stride + (rows * stride + in_row)
    else:
        # Counting in tiles shows the compiler what is aligned. Unsigned, it divides in fewer steps.
        tile = tl.cast(first, tl.uint32) // S.block_n
        if L.page % S.block_n == 0:  # The tile lies in one page, so its address is one number.
            TILES: tl.constexpr = L.page // S.block_n
            pages, slots = (tile // TILES).to(tl.int32), rows
            slot = (tile % TILES).to(tl.int32) * S.block_n
            base += _offsets(slot, L.slots_in_pack, L.slot_pack_stride, L.slot_stride)
        elif S.block_n % L.page == 0:
            pages = tile.to(tl.int32) * (S.block_n // L.page) + rows // L.page
            slots = rows % L.page
        else:
            keys = tile.to(tl.int32) * S.block_n + rows
            pages, slots = keys // L.page, keys % L.page
        if bounds is not None:
            pages = tl.minimum(tl.maximum(pages, bounds[0] // L.page), (bounds[1] - 1) // L.page)
        in_page = _offsets(slots, L.slots_in_pack, L.slot_pack_stride, L.slot_stride) + in_row
        # A 32-bit index makes a buffer load on AMD, which hides that a page's rows share an entry.
        addresses = base + tl.load(table + pages.to(tl.int64)).to(tl.int64) * stride + in_page
    return addresses


@triton.jit
def load_columns(addresses, columns, END: tl.constexpr, S: tl.constexpr):
    """Zeros past the head dim. `END` is the end of `columns`."""
    return tl.load(addresses, columns < S.dim, other=0.0) if S.dim < END else tl.load(addresses)


@triton.jit
def load_keys(
    source,
    first,
    bounds,
    column,
    WIDTH: tl.constexpr,
    END: tl.constexpr,
    L: tl.constexpr,
    S: tl.constexpr,
):
    """`WIDTH` columns from `column`, transposed. A key out of bounds may hold anything."""
    KEYS: tl.constexpr = S.block_n
    if L.by_pack:
        # A page holds the same pack of all its keys in a run, which a warp reads straight through.
        PACK: tl.constexpr = L.columns_in_pack
        run = tl.arange(0, KEYS * PACK)[None, :]
        rows, columns = run // PACK, column + tl.arange(0, WIDTH // PACK)[:, None] * PACK
        # Not `_in_row`: through it Triton 3.6 cannot see the alignment, and makes no vector loads.
        in_row = columns // PACK * L.column_pack_stride + run % PACK * L.column_stride
    else:
        rows, columns = tl.arange(0, KEYS)[:, None], column + tl.arange(0, WIDTH)[None, :]
        in_row = _in_row(columns, L)
    addresses = _addresses(source[0], source[2], first, rows, in_row, bounds, L, S)
    tile = load_columns(addresses, columns, END, S)
    if L.by_pack:
        tile = tile.reshape(WIDTH // PACK, KEYS, PACK).permute(0, 2, 1).reshape(WIDTH, KEYS)
    else:
        tile = tile.T
    return tile


@triton.jit
def _load_value_rows(
    source, first, rows, columns, bounds, END: tl.constexpr, L: tl.constexpr, S: tl.constexpr
):
    addresses = _addresses(source[1], source[2], first, rows, _in_row(columns, L), bounds, L, S)
    tile = load_columns(addresses, columns, END, S)
    if bounds is not None:  # An unwritten slot may hold NaN, which a weight of 0 does not remove.
        is_inside = (rows >= bounds[0] - first) & (rows < bounds[1] - first)
        tile = tl.where(is_inside, tile, tl.zeros_like(tile))
    return tile


@triton.jit
def load_values(
    source,
    first,
    bounds,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    L: tl.constexpr,
    S: tl.constexpr,
):
    """Rows out of bounds are zeros."""
    END: tl.constexpr = FIRST + WIDTH
    if S.pair_from > WIDTH or L.column_stride != 1:
        rows, columns = tl.arange(0, S.block_n)[:, None], FIRST + tl.arange(0, WIDTH)[None, :]
        tile = _load_value_rows(source, first, rows, columns, bounds, END, L, S)
    else:
        rows, columns = softmax.paired_rows(FIRST, WIDTH, S)
        even = _load_value_rows(source, first, rows, columns, bounds, END, L, S)
        odd = _load_value_rows(source, first, rows + 1, columns, bounds, END, L, S)
        tile = softmax.from_pairs(even, odd, WIDTH, S)
    return tile
