"""Forward attention in portable Triton. `attention.py` launches it; docs/kernels.md explains it.

One program takes a block of queries of one head and walks over their keys a tile at a time, with
a running softmax. The head dim is covered by MAIN columns and, where that saves work, TAIL more.
"""

import triton
import triton.language as tl

from rocm_boost.ops.portable import INTERPRETED, dot, narrow, round_to_bfloat16


@triton.jit
def _addresses(base, stride, ROWS: tl.constexpr, FIRST: tl.constexpr, WIDTH: tl.constexpr):
    return base + (tl.arange(0, ROWS)[:, None] * stride + (FIRST + tl.arange(0, WIDTH))[None, :])


@triton.jit
def _inside(count, ROWS: tl.constexpr, DIM: tl.constexpr, FIRST: tl.constexpr, WIDTH: tl.constexpr):
    """Which elements of a tile exist. A `count` of None means that all of its rows do."""
    inside = (FIRST + tl.arange(0, WIDTH) < DIM)[None, :]
    if count is not None:
        inside = inside & (tl.arange(0, ROWS) < count)[:, None]
    return inside


@triton.jit
def _load(
    base,
    stride,
    count,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
):
    addresses = _addresses(base, stride, ROWS, FIRST, WIDTH)
    if count is None and FIRST + WIDTH <= DIM:
        tile = tl.load(addresses)
    else:
        tile = tl.load(addresses, _inside(count, ROWS, DIM, FIRST, WIDTH), other=0.0)
    return tile


@triton.jit
def _store(base, stride, count, tile, DIM: tl.constexpr, FIRST: tl.constexpr):
    ROWS: tl.constexpr = tile.shape[0]
    WIDTH: tl.constexpr = tile.shape[1]
    tl.store(
        _addresses(base, stride, ROWS, FIRST, WIDTH),
        narrow(tile, base.dtype.element_ty),
        _inside(count, ROWS, DIM, FIRST, WIDTH),
    )


@triton.jit
def _absorb(
    state,
    operands,
    first_key,
    count,
    visible,
    DIM: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ROUND_BY_HAND: tl.constexpr,
):
    """Fold one tile of keys into the running softmax. Only edge tiles pass `count` and `visible`."""
    peak, mass, total, total_tail = state
    q, q_tail, key, k_stride, value, v_stride, scale, coarse_scale = operands
    key += tl.cast(first_key, tl.int64) * k_stride
    value += tl.cast(first_key, tl.int64) * v_stride

    scores = dot(q, _load(key, k_stride, count, BLOCK_N, DIM, 0, MAIN).T)
    if TAIL:
        scores = dot(q_tail, _load(key, k_stride, count, BLOCK_N, DIM, MAIN, TAIL).T, scores)
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))

    new_peak = tl.maximum(peak, tl.max(scores, 1))
    origin = new_peak
    if visible is not None:  # A row may have seen no key yet, and inf - inf is NaN.
        origin = tl.where(new_peak == float("-inf"), 0.0, new_peak)
    # One fused multiply-add scales and shifts a score, but leaves the rounding error of
    # `origin * scale` in the exponent. Past 2**24 that can overflow, and float32 scores are too
    # coarse for the exact scale to matter, so such rows take a power of two, which has no error.
    row_scale = tl.where(tl.abs(origin) < 16777216.0 / scale, scale, coarse_scale)
    weights = tl.exp2(tl.fma(scores, row_scale[:, None], (-origin * row_scale)[:, None]))
    decay = tl.exp2((peak - origin) * scale)
    mass = mass * decay + tl.sum(weights, 1)

    if (ROUND_BY_HAND or INTERPRETED) and q.dtype == tl.bfloat16:
        weights = round_to_bfloat16(weights)  # `mass` keeps any NaN.
    else:
        weights = weights.to(q.dtype)
    v = _load(value, v_stride, count, BLOCK_N, DIM, 0, MAIN)
    total = dot(weights, v, total * decay[:, None])
    if TAIL:
        v_tail = _load(value, v_stride, count, BLOCK_N, DIM, MAIN, TAIL)
        total_tail = dot(weights, v_tail, total_tail * decay[:, None])
    return new_peak, mass, total, total_tail


@triton.jit
def _span(starts, lengths, sequence, tokens):
    """A packed sequence's first row and length, cut to the tensor: the host never sees them."""
    start = tl.load(starts + sequence).to(tl.int64)
    length = tl.minimum(tl.load(lengths + sequence), tokens - start)
    return start, tl.where(start < 0, 0, tl.maximum(length, 0)).to(tl.int32)


# Nothing that can change with a sequence's length may select a compiled variant.
@triton.jit(
    do_not_specialize=[
        *(f"{tensor}_{axis}" for tensor in "qkvo" for axis in ("batch", "head", "row")),
        *("q_starts", "q_lengths", "k_starts", "k_lengths"),
        *("queries", "keys", "blocks", "heads", "group", "left", "right"),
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
    queries,
    keys,
    blocks,  # Blocks of queries per sequence.
    heads,
    group,  # Query heads per key head.
    left,
    right,
    scale,  # Positive, and in base 2.
    coarse_scale,  # The power of two nearest to `scale`.
    DIM: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    ALIGN: tl.constexpr,
    WIDE: tl.constexpr,  # Even the offsets within one tile need 64 bits.
    BANDED: tl.constexpr,  # Query i sees only keys i - left to i + right.
    ROUND_BY_HAND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    QREG: tl.constexpr = False,
):
    # Neighbouring programs share keys. Late queries go first: they have the most causal work.
    program = tl.program_id(0)
    first_query = (blocks - 1 - program % blocks) * BLOCK_M
    head = program // blocks % heads
    sequence = (program // blocks // heads).to(tl.int64)
    key_head = (head // group).to(tl.int64)
    head = head.to(tl.int64)

    q_start = tl.cast(first_query, tl.int64)
    k_start = 0
    if q_starts is not None:
        start, queries = _span(q_starts, q_lengths, sequence, queries)
        k_start, keys = _span(k_starts, k_lengths, sequence, keys)
        q_start += start
        if first_query >= queries:
            return
    rows = tl.minimum(queries - first_query, BLOCK_M)

    # Multiplying by ALIGN here is what tells the compiler that it may use vector loads.
    if WIDE:
        q_row, k_row = tl.cast(q_row, tl.int64), tl.cast(k_row, tl.int64)
        v_row, o_row = tl.cast(v_row, tl.int64), tl.cast(o_row, tl.int64)
    query += (sequence * q_batch + head * q_head + q_start * q_row) * ALIGN
    key += (sequence * k_batch + key_head * k_head + k_start * k_row) * ALIGN
    value += (sequence * v_batch + key_head * v_head + k_start * v_row) * ALIGN
    out += (sequence * o_batch + head * o_head + q_start * o_row) * ALIGN

    q = _load(query, q_row * ALIGN, rows, BLOCK_M, DIM, 0, MAIN)
    if QREG:
        q = tl.where(scale > 0, q, -q)
    q_tail = 0.0
    total_tail = 0.0
    if TAIL:
        q_tail = _load(query, q_row * ALIGN, rows, BLOCK_M, DIM, MAIN, TAIL)
        if QREG:
            q_tail = tl.where(scale > 0, q_tail, -q_tail)
        total_tail = tl.zeros([BLOCK_M, TAIL], tl.float32)
    operands = (q, q_tail, key, k_row * ALIGN, value, v_row * ALIGN, scale, coarse_scale)
    state = (
        tl.full([BLOCK_M], float("-inf"), tl.float32),
        tl.zeros([BLOCK_M], tl.float32),
        tl.zeros([BLOCK_M, MAIN], tl.float32),
        total_tail,
    )

    # The tiles that need a mask go first, so that their registers are free in the main loop.
    columns = tl.arange(0, BLOCK_N)[None, :]
    if BANDED:
        low = tl.maximum(first_query - left, 0)
        high = tl.minimum(first_query + rows + right, keys)
        # Every row of the block sees all of the `inner` tiles from `begin` on.
        before = tl.cdiv(tl.maximum(first_query + rows - 1 - left - low, 0), BLOCK_N)
        begin = low + before * BLOCK_N
        inner = tl.maximum(tl.minimum(first_query + right + 1, keys) - begin, 0) // BLOCK_N
        end = begin + inner * BLOCK_N
        edges = tl.cdiv(tl.maximum(high - low, 0), BLOCK_N) - inner
        positions = first_query + tl.arange(0, BLOCK_M)[:, None]
        for edge in tl.range(edges, num_stages=1):
            first = low + tl.where(edge < before, edge, edge + inner) * BLOCK_N
            visible = (columns >= positions - left - first) & (
                columns < tl.minimum(positions + right + 1, high) - first
            )
            state = _absorb(
                state,
                operands,
                first,
                high - first,
                visible,
                DIM,
                MAIN,
                TAIL,
                BLOCK_N,
                ROUND_BY_HAND,
            )
    else:
        begin = 0
        end = tl.maximum(keys - 1, 0) // BLOCK_N * BLOCK_N
        visible = columns < keys - end
        state = _absorb(
            state, operands, end, keys - end, visible, DIM, MAIN, TAIL, BLOCK_N, ROUND_BY_HAND
        )
    for first in range(begin, end, BLOCK_N):
        state = _absorb(state, operands, first, None, None, DIM, MAIN, TAIL, BLOCK_N, ROUND_BY_HAND)

    _, mass, total, total_tail = state
    share = (1.0 / tl.where(mass == 0.0, 1.0, mass))[:, None]  # No key in sight gives zeros.
    _store(out, o_row * ALIGN, rows, total * share, DIM, 0)
    if TAIL:
        _store(out, o_row * ALIGN, rows, total_tail * share, DIM, MAIN)
