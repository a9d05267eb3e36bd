"""Forward attention in portable Triton. `attention.py` launches it; docs/kernels.md explains it.

One program takes a block of queries of one head, and walks over their keys a tile at a time. It
keeps `sums`: each row's sum of weights, then its sums of weighted values for the main and the tail
columns. Triton resolves every test of a constant or of None while it compiles.
"""

# Triton reads annotations as instructions to its compiler, so most arguments must have none.
# Triton 3.5 cannot take `min` or `max` of constants, hence the conditional expressions.
# ruff: noqa: ANN001, ANN201, ANN202, FURB110, FURB136
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from typing import NamedTuple

import triton
import triton.language as tl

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


@triton.jit
def _pin(tile):
    """The identity, at no cost in the final code. Triton moves no change of layout across it."""
    return tl.where(tl.arange(0, tile.shape[0])[:, None] >= 0, tile, tl.zeros_like(tile))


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
    """The same tile as `_load`; if wide enough, with rows 2i and 2i + 1 in one thread's registers.

    The product with the values sums over rows. RDNA cannot transpose while it reads shared memory,
    so every warp would gather them 2 bytes at a time. A paired tile is stored transposed instead.
    """
    if S.pair_from > WIDTH:
        tile = _load(source, count, S.block_n, FIRST, WIDTH, S)
    else:
        base, stride = source
        # Narrow strips spread a warp over more rows, and so its stores over more memory banks.
        STRIP: tl.constexpr = WIDTH if WIDTH < 32 else 32
        columns = FIRST + tl.arange(0, WIDTH // STRIP)[:, None, None] * STRIP
        columns += tl.arange(0, STRIP)[None, None, :]
        rows = 2 * tl.arange(0, S.block_n // 2)[None, :, None]
        offsets = rows * stride + columns
        even = _load_where(base + offsets, rows, count, columns, FIRST + WIDTH, S)
        odd = _load_where(base + stride + offsets, rows + 1, count, columns, FIRST + WIDTH, S)
        tile = _pin(tl.join(even, odd).permute(1, 3, 0, 2).reshape(S.block_n, WIDTH))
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
    q = _pin(_load(queries, count, S.block_m, 0, S.main, S))
    q_tail = _pin(_load(queries, count, S.block_m, S.main, S.tail, S)) if S.tail else q
    ROWS: tl.constexpr = S.block_m  # Triton 3.6 takes no attribute inside a list.
    MAIN: tl.constexpr = S.main
    TAIL: tl.constexpr = S.tail if S.tail else 1
    mass = tl.zeros([ROWS], tl.float32)
    sums = (mass, tl.zeros([ROWS, MAIN], tl.float32), tl.zeros([ROWS, TAIL], tl.float32))
    return (q, q_tail, keys, values), tl.full([ROWS], float("-inf"), tl.float32), sums


@triton.jit
def _finish(target, count, sums, S: tl.constexpr):
    mass, total, total_tail = sums
    share = (1.0 / tl.where(mass == 0.0, 1.0, mass))[:, None]  # No key in sight gives zeros.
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
    return scores, v, v_tail


@triton.jit
def _accumulate(sums, weights, v, v_tail, S: tl.constexpr):
    mass, total, total_tail = sums
    if v.dtype == tl.bfloat16:
        # Most AMD GPUs have no instruction that rounds to bfloat16. Cutting the low bits off is
        # about as accurate, provided that `mass` adds up the cut weights: the bias divides out.
        bits = weights.to(tl.uint32, bitcast=True) & 0xFFFF0000
        mass += tl.sum(bits.to(tl.float32, bitcast=True), 1)
        weights = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        mass += tl.sum(weights, 1)
        weights = weights.to(v.dtype)
    total = dot(weights, v, total)
    if S.tail:
        total_tail = dot(weights, v_tail, total_tail)
    return mass, total, total_tail


@triton.jit
def _careful_step(operands, peak, sums, scale, first_key, high, band, S: tl.constexpr):
    """Add a tile of keys, keeping every weight relative to its row's largest score so far.

    Unless None, `high` is the end of the keys, and `band` the first and last that row 0 may see.
    """
    count = None if high is None else high - first_key
    scores, v, v_tail = _score(operands, first_key, count, S)
    if high is not None:
        columns = tl.arange(0, S.block_n)[None, :]
        visible = columns < count
        if band is not None:
            lead = columns - tl.arange(0, S.block_m)[:, None]
            visible = visible & (lead >= band[0] - first_key) & (lead <= band[1] - first_key)
        scores = tl.where(visible, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    origin = new_peak
    if high is not None:  # A row may have seen no key yet, and inf - inf is NaN.
        origin = tl.where(new_peak == float("-inf"), 0.0, new_peak)
    # Subtract, then scale. One fused multiply-add would leave the rounding error of
    # `origin * scale` in the exponent, and for large scores that alone overflows.
    weights = tl.exp2((scores - origin[:, None]) * scale)
    decay = tl.exp2((peak - origin) * scale)
    mass, total, total_tail = sums
    sums = (mass * decay, total * decay[:, None], total_tail * decay[:, None])
    return new_peak, _accumulate(sums, weights, v, v_tail, S)


@triton.jit
def _quick_steps(operands, peak, sums, scale, begin, end, S: tl.constexpr):
    """Add whole tiles with no maximum to find and no sums to rescale, and say whether that held.

    Softmax may be taken relative to any score, and bfloat16 has float32's range. So `peak` can stay
    as it is, unless a sum overflows or the rounding of `peak * scale` is large enough to matter.
    """
    # The small excess outweighs that rounding, so a tie with `peak` is cut to exactly 1.
    shift = 2.0**-11 - peak * scale
    if begin < end:  # With a bare loop, NVIDIA's assembler waits after each matrix instruction.
        for first_key in range(begin, end, S.block_n):
            scores, v, v_tail = _score(operands, first_key, None, S)
            weights = tl.exp2(tl.fma(scores, scale, shift[:, None]))
            sums = _accumulate(sums, weights, v, v_tail, S)
    mass, total, total_tail = sums
    size = mass + tl.sum(tl.abs(total), 1) + tl.sum(tl.abs(total_tail), 1)
    held = (size < 2.0**120) & (tl.abs(tl.where(begin < end, shift, 0.0)) < 2.0**11)
    return sums, tl.min(held.to(tl.int32), 0) == 1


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
