"""How a block of queries walks over its keys in the attention kernel, a tile at a time.

The *inner* tiles need no test of the sequence, the band or a mask of keys. The others are *edges*.
`operands` are the queries' main and tail columns, and where the keys and values are. `mask` is None
or as in `attention_masks.py`. `band` is None, or the first and the last key that row 0 sees.
"""

# Triton reads annotations as instructions to its compiler, so most arguments must have none.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from typing import NamedTuple

import triton
import triton.language as tl

from rocm_boost.ops import attention_masks, softmax
from rocm_boost.ops.portable import dot

# Bounds on the edges' largest scaled score, in base 2. For normal scores it is about 4 deviations.
_MODEST = tl.constexpr(80.0)
_LARGE = tl.constexpr(255.0)
_LEAST_LEAD = tl.constexpr(256)
"""Keys that give a fair idea of a row's largest score."""
_HEADROOM = tl.constexpr(96.0)


class Shape(NamedTuple):
    """The sizes that the kernel is compiled for."""

    dim: int
    main: int
    tail: int
    """The head dim is covered by `main` columns and then `tail` more, which may be none."""
    block_m: int
    block_n: int
    pair_from: int
    """The narrowest tile of values whose rows are loaded in pairs."""
    has_sinks: bool = False
    row_mask: bool = False
    """Every tile reads the mask. One that all queries share is read only by the edges."""
    additive: bool = False
    dense_mask: bool = False
    """The mask's stride between keys is 1."""
    mask_align: int = 1


@triton.jit
def _load_where(addresses, rows, count, columns, END: tl.constexpr, S: tl.constexpr):
    """Load with no more of a mask than is needed. A `count` of None means that every row exists."""
    if count is not None:
        tile = tl.load(addresses, (rows < count) & (columns < S.dim), other=0.0)
    elif S.dim < END:
        tile = tl.load(addresses, columns < S.dim, other=0.0)
    else:
        tile = tl.load(addresses)
    return tile


@triton.jit
def _load(
    source, count, ROWS: tl.constexpr, FIRST: tl.constexpr, WIDTH: tl.constexpr, S: tl.constexpr
):
    base, stride = source
    rows = tl.arange(0, ROWS)[:, None]
    columns = FIRST + tl.arange(0, WIDTH)[None, :]
    return _load_where(base + (rows * stride + columns), rows, count, columns, FIRST + WIDTH, S)


@triton.jit
def _load_values(source, count, FIRST: tl.constexpr, WIDTH: tl.constexpr, S: tl.constexpr):
    """The same tile as `_load`; if wide enough, with its rows in pairs."""
    if S.pair_from > WIDTH:
        tile = _load(source, count, S.block_n, FIRST, WIDTH, S)
    else:
        base, stride = source
        rows, columns = softmax.paired_rows(FIRST, WIDTH, S)
        offsets = rows * stride + columns
        even = _load_where(base + offsets, rows, count, columns, FIRST + WIDTH, S)
        odd = _load_where(base + stride + offsets, rows + 1, count, columns, FIRST + WIDTH, S)
        tile = softmax.from_pairs(even, odd, WIDTH, S)
    return tile


@triton.jit
def _load_queries(queries, count, FIRST: tl.constexpr, WIDTH: tl.constexpr, S: tl.constexpr):
    base, stride = queries
    # Rows past the sequence repeat its last one. A test of each would be kept until the store.
    rows = tl.minimum(tl.arange(0, S.block_m), count - 1)[:, None]
    columns = FIRST + tl.arange(0, WIDTH)[None, :]
    tile = _load_where(base + (rows * stride + columns), rows, None, columns, FIRST + WIDTH, S)
    # Pinned queries stay in registers, which leaves shared memory to the keys and values.
    return softmax.pin(tile)


@triton.jit
def load_operands(queries, count, keys, values, S: tl.constexpr):
    q = _load_queries(queries, count, 0, S.main, S)
    q_tail = _load_queries(queries, count, S.main, S.tail, S) if S.tail else q
    return q, q_tail, keys, values


@triton.jit
def _from_row(source, row):
    base, stride = source
    return base + tl.cast(row, tl.int64) * stride, stride


@triton.jit
def _score(operands, first_key, count, S: tl.constexpr):
    """A tile's unscaled scores, and its values."""
    q, q_tail, keys, values = operands
    keys, values = _from_row(keys, first_key), _from_row(values, first_key)
    # Every load comes before the first product, to overlap their latencies. It also keeps tiles of
    # different widths from sharing a buffer, which NVIDIA's assembler (12.8) can miscompile.
    k = _load(keys, count, S.block_n, 0, S.main, S)
    v = _load_values(values, count, 0, S.main, S)
    if S.tail:
        k_tail = _load(keys, count, S.block_n, S.main, S.tail, S)
        v_tail = _load_values(values, count, S.main, S.tail, S)
        scores = dot(q_tail, k_tail.T, dot(q, k.T))
    else:
        v_tail = v
        scores = dot(q, k.T)
    return scores, (v, v_tail)


@triton.jit
def _score_masked(operands, mask, scale, first_key, count, S: tl.constexpr):
    """`_score`, as `attention_masks.apply` leaves it. Without `mask`, every key is clear."""
    if mask is not None:
        # Loaded after the product, the entries would draw RDNA's scores into their own layout.
        entries = attention_masks.load(mask, first_key, count, S)
        scores, values = _score(operands, first_key, count, S)
        scores = attention_masks.apply(entries, scores, scale, S)
    else:
        scores, values = _score(operands, first_key, count, S)
        if S.additive:
            scores = attention_masks.apply(tl.zeros_like(scores), scores, scale, S)
    return scores, values


@triton.jit
def add_edge(peak, sums, operands, mask, band, scale, first_key, count, S: tl.constexpr):
    scores, values = _score_masked(operands, mask, scale, first_key, count, S)
    columns = tl.arange(0, S.block_n)[None, :]
    visible = columns < count
    if band is not None:
        lead = columns - tl.arange(0, S.block_m)[:, None]
        visible = visible & (lead >= band[0] - first_key) & (lead <= band[1] - first_key)
    unit = attention_masks.unit(scale, S)
    return softmax.add_carefully(peak, sums, scores, visible, values, unit, S)


@triton.jit
def add_edges(peak, sums, operands, mask, band, scale, spans, S: tl.constexpr):
    """The keys from `spans[0]` to `spans[1]`, and from `spans[2]` to `spans[3]`."""
    low, gap, rest, high = spans
    before = tl.cdiv(gap - low, S.block_n)
    for edge in tl.range(before + tl.cdiv(high - rest, S.block_n), num_stages=1):
        first_key = tl.where(edge < before, low, rest - before * S.block_n) + edge * S.block_n
        count = tl.where(edge < before, gap, high) - first_key
        peak, sums = add_edge(peak, sums, operands, mask, band, scale, first_key, count, S)
    return peak, sums


@triton.jit
def add_inner_carefully(peak, sums, operands, mask, scale, begin, end, S: tl.constexpr):
    unit = attention_masks.unit(scale, S)
    if begin < end:  # With a bare loop, NVIDIA's assembler waits after each matrix instruction.
        for first_key in range(begin, end, S.block_n):
            scores, values = _score_masked(operands, mask, scale, first_key, None, S)
            # Under a mask, a row may have seen no key yet.
            visible = None if mask is None else tl.full([1, 1], 1, tl.int1)
            peak, sums = softmax.add_carefully(peak, sums, scores, visible, values, unit, S)
    return peak, sums


@triton.jit
def _add_inner_rescaling(top, sums, operands, scale, begin, end, S: tl.constexpr):
    if begin < end:  # As above.
        for first_key in range(begin, end, S.block_n):
            scores, values = _score(operands, first_key, None, S)
            top, sums = softmax.add_rescaling(top, sums, scores, values, scale, S)
    return top, sums


@triton.jit
def _add_inner_quickly(shift, sums, operands, mask, scale, begin, end, S: tl.constexpr):
    unit = scale if mask is None else attention_masks.unit(scale, S)
    if begin < end:  # As above.
        for first_key in range(begin, end, S.block_n):
            if mask is None:
                scores, values = _score(operands, first_key, None, S)
            else:
                scores, values = _score_masked(operands, mask, scale, first_key, None, S)
            sums = softmax.add_quickly(shift, sums, scores, values, unit, S)
    return sums


@triton.jit
def _lead(top, sampled, keys, S: tl.constexpr):
    """How many of the inner keys to follow the maximum over, going by `sampled` others."""
    size, is_few = tl.max(tl.abs(top), 0), sampled < 8  # So few understate it.
    is_modest = size < tl.where(is_few, 0.4, 1.0) * _MODEST
    is_large = size < tl.where(is_few, 0.6, 1.0) * _LARGE
    quarter = tl.cdiv(tl.maximum(keys // 4, _LEAST_LEAD), S.block_n) * S.block_n
    return tl.where(is_modest, 0, tl.where(is_large, tl.minimum(quarter, keys), keys))


@triton.jit
def add_inner_bfloat16(peak, sums, operands, mask, scale, sampled, begin, end, S: tl.constexpr):
    """Add the inner tiles in the cheapest way that is likely to hold, and say whether it did."""
    unit = attention_masks.unit(scale, S)
    middle = begin + _lead(peak * unit, sampled, end - begin, S)
    if mask is None:
        top, sums = _add_inner_rescaling(peak * unit, sums, operands, scale, begin, middle, S)
        held = (begin == middle) | softmax.is_precise(top)
    else:
        peak, sums = add_inner_carefully(peak, sums, operands, mask, scale, begin, middle, S)
        top, held = peak * unit, True

    # Among large scores, a later one may lie far above `top`. Smaller weights leave it room.
    is_lowered = (begin < middle) & (middle < end)
    room = tl.where(is_lowered, _HEADROOM, 0.0)
    shift = softmax.quick_shift(top + room, 1.0)
    sums = softmax.scaled(sums, tl.exp2(-room))
    sums = _add_inner_quickly(shift, sums, operands, mask, scale, middle, end, S)
    return sums, softmax.has_held(shift, sums, middle < end, is_lowered) & held
