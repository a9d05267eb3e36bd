"""Attention's problems. Their sizes follow the tile, so that each tile meets its own edges."""

import functools

import torch

from rocm_boost.ops import attention, tiles
from rocm_boost.ops.attention_checks import MAX_HEAD_DIM, MIN_HEAD_DIM
from tests.emulator.problem import Problem, random_tensors, round_up

_FAR = 10**6


def settings(family, *, dtype, first_dim, spare_columns=0):
    """The first tile at `first_dim`. Then each row's tiles, near the widest head dim they serve."""
    row = functools.partial(tiles.attention_tiles, family, fp16=dtype == torch.float16)
    widest = {row(dim): dim for dim in range(MIN_HEAD_DIM, MAX_HEAD_DIM + 1)}
    every = [(dim - spare_columns, tile) for shipped, dim in widest.items() for tile in shipped]
    pairs = dict.fromkeys([(first_dim, row(first_dim)[0]), *every])
    return [{"dtype": dtype, "dim": dim, "tile": tile} for dim, tile in pairs]


def dense(dtype, dim, tile):
    def problem(name, batch, heads, queries, keys, *, retry=False):
        shapes = [(batch, heads, tokens, dim) for tokens in (queries, keys, keys)]
        q, k, v = random_tensors(dtype, *shapes)
        q *= 2  # Uneven weights, so that no key can stand in for another.
        work = _multiplications(dim, tile, queries, keys)
        if retry:  # An early key scores far above those of the edge tile.
            k[:, :, 1] = 16 * q[:, :, 0]
            work += _second_attempt(dim, tile, keys)
        call = functools.partial(attention.attention, q, k, v, tile=tile)
        return Problem(name, call, *_reference(q, k, v), batch * heads * work)

    rows, step = tile.block_m, tile.block_n
    yield problem("keys that end on a tile's edge", 1, 2, rows, 4 * step)
    yield problem("keys that end inside a tile", 1, 1, rows + 13, 2 * step + 11)
    if dtype == torch.bfloat16:
        yield problem("a second attempt", 2, 1, rows - 3, step + 5, retry=True)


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
            work += _second_attempt(dim, tile, lengths[-1])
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


def _reference(q, k, v, left=_FAR, right=_FAR):
    """The answer and the size of its terms. One key head may serve all of the query's."""
    q, k, v = q.double(), k.double(), v.double()
    lead = torch.arange(k.shape[-2]) - torch.arange(q.shape[-2])[:, None]
    scores = q @ k.mT * q.shape[-1] ** -0.5
    weights = scores.masked_fill((lead < -left) | (lead > right), -torch.inf).softmax(-1)
    return weights @ v, weights @ v.abs()


def _multiplications(dim, tile, queries, keys, left=_FAR, right=_FAR):
    """For one head: each block of queries makes two products with each tile of keys in sight."""
    seen = 0
    for first in range(0, queries, tile.block_m):
        end = min(first + tile.block_m, queries)
        seen += round_up(min(end + right, keys) - max(first - left, 0), tile.block_n)
    return 2 * tile.block_m * seen * sum(tiles.split_head_dim(dim))


def _second_attempt(dim, tile, keys):
    """The multiplications of one block that starts again, in narrower steps."""
    narrower = tile._replace(block_n=max(tile.block_n // 2, 16))
    return _multiplications(dim, narrower, tile.block_m, keys)
