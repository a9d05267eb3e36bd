"""Forward attention in portable Triton. `attention.py` launches it; docs/kernels.md explains it.

One program takes a block of queries of one head, and walks over their keys as `attention_steps.py`
describes. Triton resolves every test of a constant or of None while it compiles.
"""

# Triton reads annotations as instructions to its compiler, so most arguments must have none.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl

from rocm_boost.ops import attention_masks, softmax
from rocm_boost.ops import attention_steps as steps
from rocm_boost.ops.portable import narrow


@triton.jit
def _store(target, count, tile, FIRST: tl.constexpr, S: tl.constexpr):
    base, stride = target
    rows = tl.arange(0, tile.shape[0])[:, None]
    columns = FIRST + tl.arange(0, tile.shape[1])[None, :]
    tile = narrow(tile, base.dtype.element_ty)
    tl.store(base + (rows * stride + columns), tile, (rows < count) & (columns < S.dim))


@triton.jit
def _finish(target, count, sums, S: tl.constexpr):
    mass, total, total_tail = sums
    share = softmax.reciprocal(mass)[:, None]
    _store(target, count, total * share, 0, S)
    if S.tail:
        _store(target, count, total_tail * share, S.main, S)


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
        *("m_batch", "m_head", "m_row", "m_key"),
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
    masks,  # Or None.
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
    m_batch: tl.int64,  # These three are in units of `S.mask_align` entries.
    m_head: tl.int64,
    m_row,
    m_key: tl.int64,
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
    NARROW: tl.constexpr,  # For the rare steps, which must not cost the others any registers.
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
        q_first, q_length = _span(q_starts, q_lengths, sequence, q_length)
        k_start, k_length = _span(k_starts, k_lengths, sequence, k_length)
        q_start += q_first
        if first_query >= q_length:
            return
    count = tl.minimum(q_length - first_query, S.block_m)
    queries = _rows(query, sequence * q_batch + head * q_head, q_start, q_row, ALIGN, WIDE)
    keys = _rows(key, sequence * k_batch + key_head * k_head, k_start, k_row, ALIGN, WIDE)
    values = _rows(value, sequence * v_batch + key_head * v_head, k_start, v_row, ALIGN, WIDE)
    target = _rows(out, sequence * o_batch + head * o_head, q_start, o_row, ALIGN, WIDE)

    mask = None
    if masks is not None:
        offset = sequence * m_batch + head * m_head
        base, stride = _rows(masks, offset, q_start, m_row, S.mask_align, WIDE)
        # Rows past the sequence repeat its last one, so that no load has to test them.
        mask = (base, tl.minimum(tl.arange(0, S.block_m), count - 1)[:, None] * stride, m_key)
    inner_mask = mask if S.row_mask else None
    operands = steps.load_operands(queries, count, keys, values, S)

    # The block sees the keys from `low` to `gap`, and from `start` to `high`. Those from `start` to
    # `stop` need no test.
    band = None
    low, gap, start, stop, high = 0, 0, 0, k_length, k_length
    if BANDED:
        band = (first_query - left, first_query + right)
        low = tl.maximum(first_query - left, 0)
        high = tl.maximum(tl.minimum(first_query + count + right, k_length), low)
        before = tl.cdiv(tl.maximum(first_query + count - 1 - left - low, 0), S.block_n)
        start = tl.minimum(low + before * S.block_n, high)
        gap, stop = start, tl.minimum(first_query + right + 1, k_length)
    elif masks is not None and not S.row_mask:
        spans = attention_masks.survey(mask, k_length, S)
        if S.additive:
            spans = attention_masks.confirm(spans, queries, count, keys, k_length, scale, S)
        low, gap, start, stop, high = spans

    # The edges go first. One is cut from these keys, so each row has a peak before the inner tiles.
    inner = tl.maximum(stop - 1 - start, 0) // S.block_n * S.block_n
    begin, end = start, start + inner
    peak, sums = softmax.empty(S)
    if BANDED:
        edges = (low, gap, end, high)
        peak, sums = steps.add_edges(peak, sums, operands, mask, band, scale, edges, S)
    else:
        edge, size = end, stop - end
        # The first keys often score highest. But a mask of scores needs its tiles aligned.
        if not S.row_mask:
            edge, begin, end = start, start + size, stop
        # With no product outside a loop, NVIDIA's compiler fetches the queries anew for each tile.
        peak, sums = steps.add_edge(peak, sums, operands, inner_mask, band, scale, edge, size, S)
        if masks is not None and not S.row_mask:
            edges = (low, gap, stop, high)
            peak, sums = steps.add_edges(peak, sums, operands, mask, band, scale, edges, NARROW)

    if query.dtype.element_ty == tl.bfloat16:
        sampled = gap - low + high - start - inner
        sums, held = steps.add_inner_bfloat16(
            peak, sums, operands, inner_mask, scale, sampled, begin, end, S
        )
        if held:
            _finish(target, count, sums, S)
        else:  # Start again. Sharing no tile with the code above keeps its registers free.
            operands = steps.load_operands(queries, count, keys, values, NARROW)
            peak, sums = softmax.empty(NARROW)
            every = (low, gap, start, high)
            peak, sums = steps.add_edges(peak, sums, operands, mask, band, scale, every, NARROW)
            _finish(target, count, sums, NARROW)
    else:
        _, sums = steps.add_inner_carefully(peak, sums, operands, inner_mask, scale, begin, end, S)
        _finish(target, count, sums, S)
