"""How the attention kernel reads a mask tensor.

A `mask` is `(base, rows, key_stride)`: the address of a block's first entry, the offset of each of
its rows, and the stride between keys. `S` is the kernel's `Shape`.

A key is *clear* if the mask leaves its score alone, and *hidden* if it leaves it no weight.
"""

# Triton reads annotations as instructions to its compiler, so most arguments must have none.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl

_LN_2 = tl.constexpr(0.6931471805599453)
_CHUNK = tl.constexpr(1024)
"""Keys that a search reads at a time."""
_HIDDEN = tl.constexpr(-9000.0)
"""An additive mask hides a key with less: -inf, a dtype's lowest number, or Diffusers' -10,000."""
_SAFE_SCORE = tl.constexpr(4400.0)
"""Two scaled scores within this of 0 differ by too little to make up for that."""


@triton.jit
def _at(mask, first_key, keys, S: tl.constexpr):
    base, _, key_stride = mask
    if S.dense_mask:
        addresses = base + first_key + keys
    else:
        addresses = base + (first_key + keys).to(tl.int64) * key_stride
    return addresses


@triton.jit
def load(mask, first_key, count, S: tl.constexpr):
    """A tile's entries. Unless None, `count` is how many of its keys exist."""
    keys = tl.arange(0, S.block_n)[None, :]
    addresses = _at(mask, first_key, keys, S)
    if S.row_mask:
        addresses += mask[1]
    return tl.load(addresses) if count is None else tl.load(addresses, keys < count, other=0)


@triton.jit
def apply(entries, scores, scale, S: tl.constexpr):
    """A tile's scores under the mask. An additive mask also scales them, to base e.

    Its own entries could not be scaled instead: the lowest finite number must stay finite, so that
    a row of nothing else gives a mean.
    """
    if S.additive:
        scores = tl.fma(scores, scale * _LN_2, entries.to(tl.float32))
    else:
        scores = tl.where(entries != 0, scores, float("-inf"))
    return scores


@triton.jit
def unit(scale, S: tl.constexpr):
    """What takes the scores that `apply` returns to base 2."""
    return tl.full([], 1.0 / _LN_2, tl.float32) if S.additive else scale


@triton.jit
def _read(mask, first_key, stop, S: tl.constexpr):
    """A chunk's keys, and which of those before `stop` are seen, and which are not clear."""
    keys = first_key + tl.arange(0, _CHUNK)
    entries = tl.load(_at(mask, first_key, tl.arange(0, _CHUNK), S), keys < stop, other=0)
    if S.additive:
        is_hidden, is_changed = entries.to(tl.float32) < _HIDDEN, entries.to(tl.float32) != 0
    else:
        is_hidden, is_changed = entries == 0, entries == 0
    return keys, (keys < stop) & (is_hidden == 0), (keys < stop) & is_changed


@triton.jit
def _seen_keys(mask, start, stop, S: tl.constexpr):
    """Within these bounds: the first key that is seen, the end of those, and how many are clear."""
    clear = tl.zeros([_CHUNK], tl.int32)
    low, high = clear + stop, clear + start
    for first_key in tl.range(start, stop, _CHUNK, num_stages=1):
        keys, is_seen, is_changed = _read(mask, first_key, stop, S)
        low = tl.minimum(low, tl.where(is_seen, keys, stop))
        high = tl.where(is_seen, keys + 1, high)
        clear += (is_seen & (is_changed == 0)).to(tl.int32)
    return tl.min(low, 0), tl.max(high, 0), tl.sum(clear, 0)


@triton.jit
def _middle_run(mask, low, high, S: tl.constexpr):
    """The run of clear keys around the middle. If one has most of the keys, it is this one."""
    middle = low + (high - low) // 2
    start, stop = tl.zeros([_CHUNK], tl.int32) + low, tl.zeros([_CHUNK], tl.int32) + high
    for first_key in tl.range(low, high, _CHUNK, num_stages=1):
        keys, _, is_changed = _read(mask, first_key, high, S)
        start = tl.where(is_changed & (keys < middle), keys + 1, start)
        stop = tl.minimum(stop, tl.where(is_changed & (keys >= middle), keys, high))
    return tl.max(start, 0), tl.min(stop, 0)


@triton.jit
def survey(mask, length, S: tl.constexpr):
    """For a mask that all queries share: `low <= gap <= start <= stop <= high`.

    Keys from `start` to `stop` are clear. Those before `low`, from `gap` to `start`, and from
    `high` on are hidden: padding on the left, between a text and an image, and on the right.
    """
    low, high, clear = _seen_keys(mask, 0, length, S)
    low = tl.minimum(low, high)
    gap, start, stop = low, low, high
    if clear < high - low:
        start, stop = _middle_run(mask, low, high, S)
        _, gap, _ = _seen_keys(mask, low, start, S)
    return low, gap, start, stop, high


@triton.jit
def _grow(largest, source, start, stop, S: tl.constexpr):
    """Raise each element of `largest` to the magnitudes in its column, over these rows."""
    base, stride = source
    rows = tl.arange(0, largest.shape[0])[:, None]
    columns = tl.arange(0, largest.shape[1])[None, :]
    for first in tl.range(start, stop, largest.shape[0], num_stages=1):
        addresses = base + tl.cast(first, tl.int64) * stride + (rows * stride + columns)
        tile = tl.load(addresses, (rows < stop - first) & (columns < S.dim), other=0.0)
        largest = tl.maximum(largest, tl.abs(tile.to(tl.float32)))
    return largest


@triton.jit
def confirm(spans, queries, count, keys, length, scale, S: tl.constexpr):
    """`survey`'s spans, widened if large scores could give weight to what an additive mask hides.

    Bounding those scores and one clear key's takes no matrix product, and no values.
    """
    low, gap, start, stop, high = spans
    if (low > 0) | (gap < start) | (high < length):
        ROWS: tl.constexpr = S.block_n
        WIDTH: tl.constexpr = 2 * S.main if S.tail else S.main
        k = tl.zeros([ROWS, WIDTH], tl.float32)
        q = tl.max(tl.sum(_grow(k, queries, 0, count, S), 1), 0)
        k = _grow(k, keys, 0, low, S)
        k = _grow(k, keys, gap, tl.minimum(start + 1, stop), S)
        k = _grow(k, keys, high, length, S)
        is_safe = (start < stop) & (q * tl.max(tl.max(k, 1), 0) * scale * _LN_2 < _SAFE_SCORE)
        low, gap = tl.where(is_safe, low, 0), tl.where(is_safe, gap, start)
        high = tl.where(is_safe, high, length)
    return low, gap, start, stop, high
