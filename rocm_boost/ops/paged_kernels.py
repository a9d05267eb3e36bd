"""Causal attention over a paged cache, in portable Triton. `paged_attention.py` launches it.

`paged_kernel` is compiled in two forms. For prefill, a program takes a block of rows and all their
keys. For decode, it takes one *split* of the keys and leaves its sums in `partials`, which
`merge_kernel` adds up. Only the GPU reads a length, so one captured graph serves them all.
"""

# Triton reads annotations as instructions to its compiler, so most arguments must have none.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl

from rocm_boost.ops import paged_steps as steps
from rocm_boost.ops import softmax
from rocm_boost.ops.portable import narrow

_LOG2_E = tl.constexpr(1.4426950408889634)
_LONGEST_SPLIT = tl.constexpr(2048)
"""Keys. A longer sequence also takes the spare splits, so that its batch need not wait for it."""


@triton.jit
def _span(starts, lengths, sequence, tokens, capacity, has_new_keys):
    """A sequence's first query, and its counts of queries and keys, cut to the tensors."""
    start = tl.load(starts + sequence)
    count = tl.minimum(tl.load(starts + sequence + 1), tokens) - start
    capacity += tl.where(count > 1, count, 0) * has_new_keys  # Those need no pages.
    length = tl.maximum(tl.minimum(tl.load(lengths + sequence), capacity), 0)
    return start.to(tl.int64), tl.where(start < 0, 0, count).to(tl.int32), length.to(tl.int32)


@triton.jit
def _splits(count, length, window, usual, most, block_n):
    """A sequence's first key in sight, the keys in each of its splits, and how many those are."""
    origin = tl.maximum(length - count + 1 - window, 0) // block_n * block_n
    keys = tl.maximum(length - origin, 1)
    share = tl.maximum(tl.cdiv(keys, most), tl.minimum(tl.cdiv(keys, usual), _LONGEST_SPLIT))
    share = tl.cdiv(share, block_n) * block_n
    return origin, share, tl.cdiv(keys, share)


@triton.jit
def _first_block(starts, sequence, S: tl.constexpr):
    """Each sequence has one spare block, so that this follows from its start alone."""
    return (tl.load(starts + sequence) * S.group // S.block_m + sequence).to(tl.int32)


@triton.jit
def _owner(starts, sequences, block, S: tl.constexpr):
    """The sequence that a block of rows belongs to."""
    low, high = 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        is_after = _first_block(starts, middle, S) <= block
        low, high = tl.where(is_after, middle, low), tl.where(is_after, high, middle)
    return low


@triton.jit
def _walk(source, positions, window, low, high):
    first_seen, last_seen = tl.maximum(positions - window + 1, low), tl.minimum(positions, high - 1)
    return source, (first_seen, last_seen), low, high


@triton.jit
def _begin(sinks, heads, takes_sink, scale, S: tl.constexpr):
    """A sink is one more key, whose score is given and whose value is zero."""
    peak, sums = softmax.empty(S)
    if sinks is not None:
        peak = tl.where(takes_sink, tl.load(sinks + heads).to(tl.float32) * (_LOG2_E / scale), peak)
        sums = (tl.where(peak > float("-inf"), 1.0, 0.0), sums[1], sums[2])
    return peak, sums


@triton.jit
def _store(rows, is_real, tile, FIRST: tl.constexpr, S: tl.constexpr):
    columns = FIRST + tl.arange(0, tile.shape[1])[None, :]
    tile = narrow(tile, rows.dtype.element_ty)
    tl.store(rows[:, None] + columns, tile, is_real[:, None] & (columns < S.dim))


@triton.jit
def _store_totals(rows, is_real, sums, share, S: tl.constexpr):
    _store(rows, is_real, sums[1] * share, 0, S)
    if S.tail:
        _store(rows, is_real, sums[2] * share, S.main, S)


@triton.jit
def _finish(rows, is_real, sums, S: tl.constexpr):
    _store_totals(rows, is_real, sums, softmax.reciprocal(sums[0])[:, None], S)


@triton.jit
def partial_width(dim):
    """A split's row in `partials`: its totals, then its peak and its mass, aligned."""
    return (dim + 5) // 4 * 4


# Nothing that can change with a batch or with the size of the cache may select a compiled variant.
@triton.jit(
    do_not_specialize=[
        *(f"{tensor}_{axis}" for tensor in ("q", "o", "nk", "nv") for axis in ("row", "head")),
        *(f"{tensor}_{axis}" for tensor in "kv" for axis in ("page", "head")),
        *("starts", "lengths", "table", "table_row", "tokens", "capacity", "sequences", "blocks"),
        *("kv_heads", "window", "longest_decode", "usual_splits", "most_splits"),
    ]
)
def paged_kernel(  # noqa: C901 - most branches are settled as it is compiled.
    out,
    starts,
    lengths,
    table,
    query,
    key_cache,
    value_cache,
    new_keys,  # These two may be None.
    new_values,
    sinks,  # Or None.
    partials,  # None for prefill.
    q_row: tl.int64,  # Strides, in units of ALIGN elements.
    q_head: tl.int64,
    o_row: tl.int64,
    o_head: tl.int64,
    k_page: tl.int64,
    k_head: tl.int64,
    v_page: tl.int64,
    v_head: tl.int64,
    nk_row,
    nk_head: tl.int64,
    nv_row,
    nv_head: tl.int64,
    table_row: tl.int64,  # In elements.
    tokens,
    capacity,  # The keys that a row of the table can list.
    sequences,
    blocks,  # For prefill, of the whole batch. For decode, of each sequence.
    kv_heads,
    window,
    longest_decode,  # The decode form takes sequences of so many queries, and prefill the rest.
    usual_splits,
    most_splits,
    scale,  # Positive, and in base 2. Under a soft cap it applies to a tanh.
    cap,  # What turns a product into twice the argument of that tanh, in base 2. Or None.
    ALIGN: tl.constexpr,
    K: tl.constexpr,  # The layouts of the cache's keys and values, and of new tokens.
    V: tl.constexpr,
    NEW: tl.constexpr,
    S: tl.constexpr,
):
    program = tl.program_id(0)
    if partials is None:
        # Neighbouring programs share keys. Late queries go first: they have the most work.
        block, kv_head = blocks - 1 - program % blocks, program // blocks
        sequence = _owner(starts, sequences, block, S)
        block -= _first_block(starts, sequence, S)
    else:
        # Neighbouring programs read the same pages. Late splits go last: they are often empty.
        block, kv_head = program % blocks, program // blocks % kv_heads
        sequence = program // blocks // kv_heads % sequences
        split = program // blocks // kv_heads // sequences
    start, count, length = _span(starts, lengths, sequence, tokens, capacity, new_keys is not None)
    first_row, last_row = block * S.block_m, count * S.group - 1
    is_ours = count > longest_decode if partials is None else count <= longest_decode
    if (not is_ours) | (first_row < 0) | (first_row > last_row):
        return

    # Rows past the sequence repeat its last one, and are not stored.
    rows = first_row + tl.arange(0, S.block_m)
    is_real, rows = rows <= last_row, tl.minimum(rows, last_row)
    token, heads = rows // S.group, kv_head * S.group + rows % S.group
    context = length - count
    positions = context + token
    earliest = context + first_row // S.group
    latest = context + tl.minimum(first_row + S.block_m - 1, last_row) // S.group
    low, high, takes_sink = tl.maximum(earliest - window + 1, 0), latest + 1, True
    if partials is not None:
        origin, share, splits = _splits(count, length, window, usual_splits, most_splits, S.block_n)
        if split >= splits:
            return
        low = tl.maximum(low, origin + split * share)
        high = tl.minimum(high, origin + split * share + share)
        takes_sink = split == 0
    # Each row's own key is in an edge, so that it has a peak before the inner tiles.
    clear = (latest - window + 1, earliest)

    queries = steps.queries_at(query + ((start + token) * q_row + heads * q_head) * ALIGN, S)
    scoring = (queries, scale, cap)
    cache = (
        (key_cache + kv_head * k_head * ALIGN, k_page * ALIGN),
        (value_cache + kv_head * v_head * ALIGN, v_page * ALIGN),
        table + sequence * table_row,
    )
    cached_end = high
    if new_keys is not None:  # As in vLLM, a lone query's key is read from the cache.
        cached_end = tl.where(count > 1, tl.minimum(high, context), high)
        fresh = (
            (new_keys + (start * nk_row + kv_head * nk_head) * ALIGN, nk_row * ALIGN),
            (new_values + (start * nv_row + kv_head * nv_head) * ALIGN, nv_row * ALIGN),
            table,
        )
        first_new = tl.maximum(low, cached_end) - context
        new = _walk(fresh, token, window, tl.maximum(first_new, 0), high - context)
        new_inner = steps.inner_tiles(new, (clear[0] - context, clear[1] - context), S)
    cached = _walk(cache, positions, window, low, cached_end)
    inner = steps.inner_tiles(cached, clear, S)

    peak, sums = _begin(sinks, heads, takes_sink, scale, S)
    peak, sums = steps.add_edges(peak, sums, scoring, cached, inner, K, V, S)
    if new_keys is not None:
        if partials is not None:  # A decode step has too few new tokens to fill a tile.
            new_inner = (0, 0)
        peak, sums = steps.add_edges(peak, sums, scoring, new, new_inner, NEW, NEW, S)

    target = out + ((start + token) * o_row + heads * o_head) * ALIGN
    if partials is not None:
        peak, sums = steps.add_inner_carefully(peak, sums, scoring, cached, inner, K, V, S)
        if splits == 1:
            _finish(target, is_real, sums, S)
        else:
            row = (sequence * longest_decode + token) * kv_heads * S.group + heads
            kept = partials + (row * most_splits + split) * partial_width(S.dim)
            _store_totals(kept, is_real, sums, 1.0, S)
            tl.store(kept + S.dim, peak, is_real)
            tl.store(kept + S.dim + 1, sums[0], is_real)
    elif query.dtype.element_ty == tl.bfloat16:
        shift, was_used = softmax.quick_shift(peak, scale), inner[0] < inner[1]
        sums = steps.add_inner_quickly(shift, sums, scoring, cached, inner, K, V, S)
        if new_keys is not None:
            sums = steps.add_inner_quickly(shift, sums, scoring, new, new_inner, NEW, NEW, S)
            was_used |= new_inner[0] < new_inner[1]
        if softmax.has_held(shift, sums, was_used):
            _finish(target, is_real, sums, S)
        else:  # Start again, with every tile as an edge.
            peak, sums = _begin(sinks, heads, takes_sink, scale, S)
            peak, sums = steps.add_edges(peak, sums, scoring, cached, (0, 0), K, V, S)
            if new_keys is not None:
                peak, sums = steps.add_edges(peak, sums, scoring, new, (0, 0), NEW, NEW, S)
            _finish(target, is_real, sums, S)
    else:
        peak, sums = steps.add_inner_carefully(peak, sums, scoring, cached, inner, K, V, S)
        if new_keys is not None:
            peak, sums = steps.add_inner_carefully(peak, sums, scoring, new, new_inner, NEW, NEW, S)
        _finish(target, is_real, sums, S)


@triton.jit(
    do_not_specialize=[
        *("starts", "lengths", "o_row", "o_head", "tokens", "capacity", "heads", "window"),
        *("has_new_keys", "longest_decode", "usual_splits", "most_splits", "block_n"),
    ]
)
def merge_kernel(
    out,
    starts,
    lengths,
    partials,
    o_row: tl.int64,  # In elements. The other arguments are those of the decode launch.
    o_head: tl.int64,
    tokens,
    capacity,
    heads,
    window,
    has_new_keys,
    longest_decode,
    usual_splits,
    most_splits,
    block_n,
    scale,
    DIM: tl.constexpr,
    SPLITS: tl.constexpr,  # A power of two that covers `most_splits`.
    WIDTH: tl.constexpr,  # The columns of one program.
):
    STRIPS: tl.constexpr = (DIM + WIDTH - 1) // WIDTH
    row = tl.program_id(0) // STRIPS
    sequence, token = row // heads // longest_decode, row // heads % longest_decode
    start, count, length = _span(starts, lengths, sequence, tokens, capacity, has_new_keys)
    _, _, splits = _splits(count, length, window, usual_splits, most_splits, block_n)
    if (token >= count) | (count > longest_decode) | (splits == 1):
        return

    split = tl.arange(0, SPLITS)
    columns = tl.program_id(0) % STRIPS * WIDTH + tl.arange(0, WIDTH)
    kept, is_there = partials + (row * most_splits + split) * partial_width(DIM), split < splits
    peaks = tl.load(kept + DIM, is_there, other=float("-inf"))
    masses = tl.load(kept + DIM + 1, is_there, other=0.0)
    totals = tl.load(kept[:, None] + columns, is_there[:, None] & (columns < DIM), other=0.0)
    peak = tl.max(peaks, 0)
    weights = tl.exp2((peaks - tl.where(peak == float("-inf"), 0.0, peak)) * scale)
    result = tl.sum(totals * weights[:, None], 0) * softmax.reciprocal(tl.sum(masses * weights, 0))
    target = out + (start + token) * o_row + row % heads * o_head
    tl.store(target + columns, narrow(result, out.dtype.element_ty), columns < DIM)
