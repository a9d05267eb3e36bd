"""Attention's problems. Their sizes follow the tile, so that each tile meets its own edges."""

import functools

import torch

from rocm_boost.ops import attention, tiles
from rocm_boost.ops.attention_checks import MAX_HEAD_DIM, MIN_HEAD_DIM
from tests.emulator.problem import Problem, random_tensors, round_up

_FAR = 10**6
_LEAD = 256
"""Among large scores, the keys over which the kernel follows the maximum."""


def settings(family, *, dtype, first_dim, spare_columns=0, row_mask=False):
    """The first tile at `first_dim`. Then each row's tiles, near the widest head dim they serve."""
    options = {"fp16": dtype == torch.float16, "row_mask": row_mask}
    row = functools.partial(tiles.attention_tiles, family, **options)
    widest = {row(dim): dim for dim in range(MIN_HEAD_DIM, MAX_HEAD_DIM + 1)}
    every = [(dim - spare_columns, tile) for shipped, dim in widest.items() for tile in shipped]
    pairs = dict.fromkeys([(first_dim, row(first_dim)[0]), *every])
    return [{"dtype": dtype, "dim": dim, "tile": tile} for dim, tile in pairs]


def dense(dtype, dim, tile):
    def problem(name, batch, heads, queries, keys, *, retry=False, large=False):
        shapes = [(batch, heads, tokens, dim) for tokens in (queries, keys, keys)]
        q, k, v = random_tensors(dtype, *shapes)
        q *= 2  # Uneven weights, so that no key can stand in for another.
        work = _multiplications(dim, tile, queries, keys)
        if large:
            _make_large(q, k)
        if retry:  # A late key scores far above those of the edge tile.
            k[:, :, -2] = 16 * q[:, :, 0]
            work += _narrow_steps(dim, tile, keys)
        call = functools.partial(attention.attention, q, k, v, tile=tile)
        return Problem(name, call, *_reference(q, k, v), batch * heads * work)

    rows, step = tile.block_m, tile.block_n
    yield problem("keys that end on a tile's edge", 1, 2, rows, 4 * step)
    yield problem("keys that end inside a tile", 1, 1, rows + 13, 2 * step + 11)
    if dtype == torch.bfloat16:
        yield problem("a second attempt", 2, 1, rows - 3, step + 5, retry=True)
        yield problem("large scores", 1, 1, rows, _LEAD + step + 9, large=True)


def key_mask(dtype, dim, tile, *, additive):
    def problem(name, keys, *spans, large=False):
        """The last span is the longest. Hidden keys are not multiplied."""
        q, k, v = random_tensors(dtype, *[(1, 1, n, dim) for n in (rows - 3, keys, keys)])
        q *= 2
        if large:
            _make_large(q, k)
        seen = torch.zeros(1, keys, dtype=torch.bool)
        for start, stop in spans:
            seen[:, start:stop] = True
        bias = torch.zeros(1, keys).masked_fill(~seen, -10000).to(dtype)
        *edges, run = (stop - start for start, stop in spans)
        work = _multiplications(dim, tile, rows, run) + _narrow_steps(dim, tile, sum(edges))
        call = functools.partial(
            attention.attention, q, k, v, bias if additive else seen, tile=tile
        )
        return Problem(name, call, *_reference(q, k, v, bias=bias), work)

    rows, step = tile.block_m, tile.block_n
    yield problem("padding on the right", 3 * step + 7, (0, 2 * step + 3))
    yield problem("padding on both sides, and a hole", 5 * step, (2, 21), (step + 9, 5 * step - 1))
    if dtype == torch.bfloat16:
        yield problem("large scores", _LEAD + 2 * step, (1, _LEAD + step + 9), large=True)


def row_mask(dtype, dim, tile, *, additive, aligned):
    def problem(name, queries, keys, *, blind=False):
        q, k, v, noise = random_tensors(
            dtype, *[(1, 1, n, dim) for n in (queries, keys, keys)], (queries, keys)
        )
        q *= 2
        bias = noise.masked_fill(noise < -1, -torch.inf)
        bias[:, -1] = 0
        if blind:  # One row sees no key of the edge tile, and one sees none at all.
            bias[1, step:], bias[2] = -torch.inf, -torch.inf
        if not additive:
            bias = bias.masked_fill(bias > -torch.inf, 0)
        stride = round_up(keys, 8) + (not aligned)
        mask = torch.zeros(queries, stride, dtype=dtype if additive else torch.bool)[:, :keys]
        mask.copy_(bias if additive else bias == 0)
        call = functools.partial(attention.attention, q, k, v, mask, tile=tile)
        work = _multiplications(dim, tile, queries, keys)
        return Problem(name, call, *_reference(q, k, v, bias=bias), work)

    rows, step = tile.block_m, tile.block_n
    yield problem("every row sees some keys", rows + 13, 2 * step + 11)
    yield problem("rows that see few keys, or none", rows, 3 * step, blind=True)


def packed(dtype, dim, tile):
    def problem(name, heads, lengths, left, right, *, retry=False):
        # Two rows before each sequence belong to none, and must keep their contents.
        starts = [2 * (i + 1) + sum(lengths[:i]) for i in range(len(lengths))]
        tokens = starts[-1] + lengths[-1]
        q, k, v, out = random_tensors(dtype, *[(tokens, n, dim) for n in (heads, 1, 1, heads)])
        q *= 2
        work = sum(_multiplications(dim, tile, n, n, left, right) for n in lengths)
        if retry:  # Only the last block, whose main loop meets this key.
            k[starts[-1] + 1] = 16 * q[-1]
            work += _narrow_steps(dim, tile, lengths[-1])
        answer, size = out.double(), torch.zeros(out.shape, dtype=torch.float64)
        for start, length in zip(starts, lengths, strict=True):
            rows = slice(start, start + length)
            results = _reference(*(x[rows].transpose(0, 1) for x in (q, k, v)), left, right)
            answer[rows], size[rows] = (x.transpose(0, 1) for x in results)
        spans = [torch.tensor(x, dtype=torch.int32) for x in (starts, lengths)]
        options = {"out": out, "window": (left, right), "tile": tile}
        call = functools.partial(
            attention.packed_attention, q, k, v, *spans, max(lengths), **options
        )
        return Problem(name, call, answer, size, heads * work)

    rows, step = tile.block_m, tile.block_n
    yield problem("causal", 1, [1, 0, rows + 5], _FAR, 0)
    # Both of the window's edges cut tiles, and a whole tile lies between them. The blocks are full,
    # because a row of padding that sees no key would bring on a second attempt.
    length = round_up(3 * step, rows)
    yield problem("a window, with grouped heads", 2, [length], length - step + 3, 2 * step + 7)
    if dtype == torch.bfloat16:
        yield problem("a causal second attempt", 1, [rows + 1], _FAR, 0, retry=True)


def _make_large(q, k):
    """Adds about 150 to every scaled score, in base 2."""
    q[..., 0] = k[..., 0] = 10 * q.shape[-1] ** 0.25


def _reference(q, k, v, left=_FAR, right=_FAR, bias=0):
    """The answer and the size of its terms. One key head may serve all of the query's."""
    q, k, v = q.double(), k.double(), v.double()
    lead = torch.arange(k.shape[-2]) - torch.arange(q.shape[-2])[:, None]
    scores = q @ k.mT * q.shape[-1] ** -0.5 + bias
    weights = scores.masked_fill((lead < -left) | (lead > right), -torch.inf).softmax(-1)
    weights = weights.nan_to_num()  # A row that sees no key gives zeros.
    return weights @ v, weights @ v.abs()


def _multiplications(dim, tile, queries, keys, left=_FAR, right=_FAR):
    """For one head: each block of queries makes two products with each tile of keys in sight."""
    seen = 0
    for first in range(0, queries, tile.block_m):
        end = min(first + tile.block_m, queries)
        seen += round_up(min(end + right, keys) - max(first - left, 0), tile.block_n)
    return 2 * tile.block_m * seen * sum(tiles.split_head_dim(dim))


def _narrow_steps(dim, tile, keys):
    """The multiplications of one block in the steps of a second attempt, or of a mask's edges."""
    narrower = tile._replace(block_n=max(tile.block_n // 2, 16))
    return _multiplications(dim, narrower, tile.block_m, keys)
