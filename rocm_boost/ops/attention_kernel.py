"""Forward attention in portable Triton. `attention.py` launches it; docs/kernels.md explains it.

One program takes a block of queries of one head, and walks over their keys a tile at a time, as
`softmax.py` describes. Triton resolves every test of a constant or of None while it compiles.
"""

# Triton reads annotations as instructions to its compiler, so most arguments must have none.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from typing import NamedTuple

import triton
import triton.language as tl

from rocm_boost.ops import softmax
from rocm_boost.ops.portable import dot, narrow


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
def _store(target, count, tile, FIRST: tl.constexpr, S: tl.constexpr):
    base, stride = target
    rows = tl.arange(0, tile.shape[0])[:, None]
    columns = FIRST + tl.arange(0, tile.shape[1])[None, :]
    tile = narrow(tile, base.dtype.element_ty)
    tl.store(base + (rows * stride + columns), tile, (rows < count) & (columns < S.dim))


@triton.jit
def _start(queries, count, keys, values, S: tl.constexpr):
    """The operands of every step, each row's largest score so far, and empty sums."""
    # Pinned queries stay in registers, which leaves shared memory to the keys and values.
    q = softmax.pin(_load(queries, count, S.block_m, 0, S.main, S))
    q_tail = softmax.pin(_load(queries, count, S.block_m, S.main, S.tail, S)) if S.tail else q
    peak, sums = softmax.empty(S)
    return (q, q_tail, keys, values), peak, sums


@triton.jit
def _finish(target, count, sums, S: tl.constexpr):
    mass, total, total_tail = sums
    share = softmax.reciprocal(mass)[:, None]
    _store(target, count, total * share, 0, S)
    if S.tail:
        _store(target, count, total_tail * share, S.main, S)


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
def _careful_step(operands, peak, sums, scale, first_key, high, band, S: tl.constexpr):
    """Unless None, `high` is the end of the keys, and `band` the first and last that row 0 sees."""
    count = None if high is None else high - first_key
    scores, values = _score(operands, first_key, count, S)
    if high is None:
        visible = None
    else:
        columns = tl.arange(0, S.block_n)[None, :]
        visible = columns < count
        if band is not None:
            lead = columns - tl.arange(0, S.block_m)[:, None]
            visible = visible & (lead >= band[0] - first_key) & (lead <= band[1] - first_key)
    return softmax.add_carefully(peak, sums, scores, visible, values, scale, S)


@triton.jit
def _quick_steps(operands, peak, sums, scale, begin, end, S: tl.constexpr):
    """Add whole tiles quickly, and say whether that held."""
    shift = softmax.quick_shift(peak, scale)
    if begin < end:  # With a bare loop, NVIDIA's assembler waits after each matrix instruction.
        for first_key in range(begin, end, S.block_n):
            scores, values = _score(operands, first_key, None, S)
            sums = softmax.add_quickly(shift, sums, scores, values, scale, S)
    return sums, softmax.has_held(shift, sums, begin < end)


@triton.jit
def _span(starts, lengths, sequence, tokens):
    """A packed sequence's first row and length, cut to the tensor: the host never sees them."""
    start = tl.load(starts + sequence).to(tl.int64)
    length = tl.minimum(tl.load(lengths + sequence), tokens - start)
    return start, tl.where(start < 0, 0, tl.maximum(length, 0)).to(tl.int32)


@triton.jit
def _rows(tensor, offset, first_row, stride, ALIGN: tl.constexpr, WIDE: tl.constexpr):
    """A first row's address and the row stride. Seeing ALIGN lets the compiler use vector loads."""
    if WIDE:
        stride = tl.cast(stride, tl.int64)
    return tensor + (offset + first_row * stride) * ALIGN, stride * ALIGN


# Nothing that can change with a sequence's length may select a compiled variant.
@triton.jit(
    do_not_specialize=[
        *(f"{tensor}_{axis}" for tensor in "qkvo" for axis in ("batch", "head", "row")),
        *("q_starts", "q_lengths", "k_starts", "k_lengths", "q_length", "k_length"),
        *("blocks", "heads", "group", "left", "right"),
    ]
)
def attention_kernel(
    query,
    key,
    value,
    out,
    q_starts,  # These four are None for a dense batch.
    q_lengths,
    k_starts,
    k_lengths,
    q_batch: tl.int64,  # Strides, in units of ALIGN elements.
    q_head: tl.int64,
    q_row,
    k_batch: tl.int64,
    k_head: tl.int64,
    k_row,
    v_batch: tl.int64,
    v_head: tl.int64,
    v_row,
    o_batch: tl.int64,
    o_head: tl.int64,
    o_row,
    q_length,  # For a packed batch, those of the whole tensors.
    k_length,
    blocks,  # Blocks of queries per sequence.
    heads,
    group,  # Query heads per key head.
    left,
    right,
    scale,  # Positive, and in base 2.
    ALIGN: tl.constexpr,
    WIDE: tl.constexpr,  # Even the offsets within one tile need 64 bits.
    BANDED: tl.constexpr,  # Query i sees only keys i - left to i + right.
    S: tl.constexpr,
    RETRY: tl.constexpr,  # The Shape for a second attempt.
):
    # Neighbouring programs share keys. Late queries go first: they have the most causal work.
    program = tl.program_id(0)
    first_query = (blocks - 1 - program % blocks) * S.block_m
    head = program // blocks % heads
    sequence = (program // blocks // heads).to(tl.int64)
    key_head = (head // group).to(tl.int64)
    head = head.to(tl.int64)

    q_start = tl.cast(first_query, tl.int64)
    k_start = 0
    if q_starts is not None:
        start, q_length = _span(q_starts, q_lengths, sequence, q_length)
        k_start, k_length = _span(k_starts, k_lengths, sequence, k_length)
        q_start += start
        if first_query >= q_length:
            return
    count = tl.minimum(q_length - first_query, S.block_m)
    queries = _rows(query, sequence * q_batch + head * q_head, q_start, q_row, ALIGN, WIDE)
    keys = _rows(key, sequence * k_batch + key_head * k_head, k_start, k_row, ALIGN, WIDE)
    values = _rows(value, sequence * v_batch + key_head * v_head, k_start, v_row, ALIGN, WIDE)
    target = _rows(out, sequence * o_batch + head * o_head, q_start, o_row, ALIGN, WIDE)
    operands, peak, sums = _start(queries, count, keys, values, S)

    # The block sees keys from `low` to `high`, and every row sees those from `begin` to `end`.
    # The edges go first. They include key `end`, so each row has a peak before the main loop.
    if BANDED:
        band = (first_query - left, first_query + right)
        low = tl.maximum(first_query - left, 0)
        high = tl.minimum(first_query + count + right, k_length)
        before = tl.cdiv(tl.maximum(first_query + count - 1 - left - low, 0), S.block_n)
        begin = low + before * S.block_n
        inner = tl.maximum(tl.minimum(first_query + right, k_length - 1) - begin, 0) // S.block_n
        end = begin + inner * S.block_n
        for edge in tl.range(tl.cdiv(tl.maximum(high - low, 0), S.block_n) - inner, num_stages=1):
            first_key = low + tl.where(edge < before, edge, edge + inner) * S.block_n
            peak, sums = _careful_step(operands, peak, sums, scale, first_key, high, band, S)
    else:
        band = None
        low, high, begin = 0, k_length, 0
        end = tl.maximum(k_length - 1, 0) // S.block_n * S.block_n
        peak, sums = _careful_step(operands, peak, sums, scale, end, high, band, S)

    if query.dtype.element_ty == tl.bfloat16:
        sums, held = _quick_steps(operands, peak, sums, scale, begin, end, S)
        if held:
            _finish(target, count, sums, S)
        else:  # Start again. Sharing no tile with the code above keeps its registers free.
            operands, peak, sums = _start(queries, count, keys, values, RETRY)
            for first in tl.range(low, high, RETRY.block_n, num_stages=1):
                peak, sums = _careful_step(operands, peak, sums, scale, first, high, band, RETRY)
            _finish(target, count, sums, RETRY)
    else:
        if begin < end:  # As in `_quick_steps`.
            for first in range(begin, end, S.block_n):
                peak, sums = _careful_step(operands, peak, sums, scale, first, None, None, S)
        _finish(target, count, sums, S)
