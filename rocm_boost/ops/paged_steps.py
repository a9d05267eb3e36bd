"""How a block of rows walks over its keys, in either paged attention kernel.

A row is one query head of one token, and a block holds rows that share a key head. Every row sees
all of the *inner* tiles. The *edges*, which some row sees only a part of, take a mask.

A `walk` is `(source, sight, low, high)`: the keys from `low` to `high` of one source, of which
each row sees those from `sight[0]` to `sight[1]`. `K` and `V` are the source's layouts.
"""

# Triton reads annotations as instructions to its compiler, so most arguments must have none.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from typing import NamedTuple

import triton
import triton.language as tl

from rocm_boost.ops import softmax
from rocm_boost.ops.paged_loads import load_columns, load_keys, load_values
from rocm_boost.ops.portable import dot


class Shape(NamedTuple):
    """The sizes that a kernel is compiled for."""

    dim: int
    main: int
    tail: int
    """The head dim is covered by `main` columns and then `tail` more, which may be none."""
    strip: int
    """The columns that are scored at a time where registers cannot hold the queries, or else 0."""
    group: int
    """Query heads per key head."""
    block_m: int
    block_n: int
    pair_from: int
    """The narrowest tile of values whose rows are loaded in pairs."""
    has_sinks: bool


@triton.jit
def _load_queries(rows, FIRST: tl.constexpr, WIDTH: tl.constexpr, S: tl.constexpr):
    columns = FIRST + tl.arange(0, WIDTH)[None, :]
    # Pinned queries stay in registers, which leaves shared memory to the keys and values.
    return softmax.pin(load_columns(rows[:, None] + columns, columns, FIRST + WIDTH, S))


@triton.jit
def queries_at(rows, S: tl.constexpr):
    """Given each row's address: the main and tail columns, or for strips that address."""
    if S.strip:
        q, q_tail = rows, rows
    else:
        q = _load_queries(rows, 0, S.main, S)
        q_tail = _load_queries(rows, S.main, S.tail, S) if S.tail else q
    return q, q_tail


@triton.jit
def _score(queries, cap, source, first, bounds, K: tl.constexpr, V: tl.constexpr, S: tl.constexpr):
    """A tile's unscaled scores, and its values."""
    q, q_tail = queries
    if S.strip:
        ROWS: tl.constexpr = S.block_m
        KEYS: tl.constexpr = S.block_n
        END: tl.constexpr = (S.dim + S.strip - 1) // S.strip * S.strip
        scores = tl.zeros([ROWS, KEYS], tl.float32)
        for column in tl.range(0, S.dim, S.strip, num_stages=1):
            k = load_keys(source, first, bounds, column, S.strip, END, K, S)
            columns = column + tl.arange(0, S.strip)[None, :]
            scores = dot(load_columns(q[:, None] + columns, columns, END, S), k, scores)
        v = load_values(source, first, bounds, 0, S.main, V, S)
        v_tail = load_values(source, first, bounds, S.main, S.tail, V, S) if S.tail else v
    else:
        # Every load comes before the first product, as in the dense kernel.
        k = load_keys(source, first, bounds, 0, S.main, S.main, K, S)
        v = load_values(source, first, bounds, 0, S.main, V, S)
        if S.tail:
            k_tail = load_keys(source, first, bounds, S.main, S.tail, S.main + S.tail, K, S)
            v_tail = load_values(source, first, bounds, S.main, S.tail, V, S)
            scores = dot(q_tail, k_tail, dot(q, k))
        else:
            v_tail = v
            scores = dot(q, k)
    if cap is not None:  # tanh, which Triton has only in each vendor's own library.
        scores = 1.0 - 2.0 / (tl.exp2(scores * cap) + 1.0)
    return scores, (v, v_tail)


@triton.jit
def inner_tiles(walk, clear, S: tl.constexpr):
    """Where they begin and end, given the keys that every row sees."""
    _, _, low, high = walk
    begin = tl.cdiv(tl.maximum(low, clear[0]), S.block_n) * S.block_n
    return begin, tl.maximum(tl.minimum(high, clear[1]) // S.block_n * S.block_n, begin)


@triton.jit
def add_edges(peak, sums, scoring, walk, inner, K: tl.constexpr, V: tl.constexpr, S: tl.constexpr):
    """Every tile but the inner ones. `scoring` is the queries, the scale and the soft cap."""
    queries, scale, cap = scoring
    source, sight, low, high = walk
    begin, end = inner
    start = low // S.block_n * S.block_n
    stop = tl.where(low < high, high - (end - begin), start)
    for edge in tl.range(start, stop, S.block_n, num_stages=1):
        first = tl.where(edge < begin, edge, edge + (end - begin))
        scores, values = _score(queries, cap, source, first, (low, high), K, V, S)
        keys = first + tl.arange(0, S.block_n)[None, :]
        visible = (keys >= sight[0][:, None]) & (keys <= sight[1][:, None])
        peak, sums = softmax.add_carefully(peak, sums, scores, visible, values, scale, S)
    return peak, sums


@triton.jit
def add_inner_carefully(
    peak, sums, scoring, walk, inner, K: tl.constexpr, V: tl.constexpr, S: tl.constexpr
):
    queries, scale, cap = scoring
    begin, end = inner
    if begin < end:  # With a bare loop, NVIDIA's assembler waits after each matrix instruction.
        for first in range(begin, end, S.block_n):
            scores, values = _score(queries, cap, walk[0], first, None, K, V, S)
            peak, sums = softmax.add_carefully(peak, sums, scores, None, values, scale, S)
    return peak, sums


@triton.jit
def add_inner_quickly(
    shift, sums, scoring, walk, inner, K: tl.constexpr, V: tl.constexpr, S: tl.constexpr
):
    queries, scale, cap = scoring
    begin, end = inner
    if begin < end:
        for first in range(begin, end, S.block_n):
            scores, values = _score(queries, cap, walk[0], first, None, K, V, S)
            sums = softmax.add_quickly(shift, sums, scores, values, scale, S)
    return sums
