"""Paged attention's problems. Their sizes follow the tile, and their caches hold NaN where unused.

A *form* holds the keywords of `PagedProblem` that select a compiled variant.
"""

import functools

import torch

from rocm_boost.ops import tiles
from rocm_boost.ops.attention_checks import MIN_HEAD_DIM
from rocm_boost.ops.paged_attention import paged_attention
from rocm_boost.ops.paged_batch import MAX_HEAD_DIM
from tests.emulator.paged_work import Work
from tests.emulator.problem import Problem, round_up
from tests.rig.paged import PagedProblem

# The first two are those of vLLM's ROCM_ATTN and TRITON_ATTN.
PACKED = {"layout": "packed", "new_tokens": True}
TOKEN_MAJOR = {"layout": "token-major"}
UNUSUAL = {"layout": "interleaved", "page": 24, "group": 3, "sinks": True, "softcap": 5.0}
LARGE_PAGES = {"layout": "packed", "new_tokens": True, "page": 544, "group": 7}
SMALL = {"is_small": True}  # A cache under 2 GiB. All others are larger, as a server's is.
FLOAT16 = {"dtype": torch.float16}
_HEADS_IN_SLOT = 8


def every_tile(row, family):
    """The first tile at head dim 128. Then each row's tiles, at the widest dim that they serve."""
    widest = {row(family, dim): dim for dim in range(MIN_HEAD_DIM, MAX_HEAD_DIM + 1)}
    every = [(dim, tile) for shipped, dim in widest.items() for tile in shipped]
    pairs = dict.fromkeys([(128, row(family, 128)[0]), *every])
    return [{"family": family, "dim": dim, "tile": tile} for dim, tile in pairs]


def first_tiles(row, dims, family):
    return [{"family": family, "dim": dim, "tile": row(family, dim)[0]} for dim in dims]


def prefill(form, family, dim, tile):
    decode_tile = tiles.decode_tiles(family, dim)[0]._replace(programs=1)
    problem = functools.partial(_problem, form, family, dim, tile, decode_tile)
    # The fewest queries that make a prefill, and those that fill a block.
    few, step = tiles.MAX_DECODE_QUERIES + 1, tile.block_n
    full = max(tile.block_m // form.get("group", 4), few)
    count = max(full, 2 * step) + 3  # The last block has whole tiles of new tokens in sight.
    yield problem("cached context, then new tokens", [(count, count + 2 * step + 5)])
    mixed = [(1, 3 * step + 2), (few, few), (0, 0), (2, step + 1)]
    yield problem("a mixed batch", mixed, kv_heads=2)
    yield problem("a window", [(few, few + 5 * step + 3)], window=2 * step + few + 2)
    if "dtype" not in form and "softcap" not in form:
        yield problem("a second attempt", [(few, few + step + 3)], loud_key=1)


def decode(form, family, dim, tile):
    # Few programs make few splits, so that each has several tiles for its main loop.
    prefill_tile, step = tiles.prefill_tiles(family, dim)[0], tile.block_n
    problem = functools.partial(
        _problem, form, family, dim, prefill_tile, tile._replace(programs=1)
    )
    batch = [(1, 6 * step + 3), (0, 0), (1, 1), (1, step)]
    yield problem("splits, and sequences too short for them", batch, kv_heads=2)
    batch = [(tiles.MAX_DECODE_QUERIES, 4 * step + 11), (0, 9), (3, 3), (1, step + 1)]
    yield problem("a speculative step", batch)
    batch = [(1, 9 * step + 5), *[(0, 0)] * 7]
    yield problem("a window", batch, window=5 * step + 2)


def merge(form, family, dim, tile):
    """Each tile of keys is a split. The merge is compiled for each of these three counts."""
    prefill_tile, step = tiles.prefill_tiles(family, dim)[0], tile.block_n
    problem = functools.partial(
        _problem, form, family, dim, prefill_tile, tile._replace(programs=64)
    )
    yield problem("new tokens in two splits", [(4, 2 * step + 1)], split=step)
    for splits in (9, 33):
        yield problem(f"{splits} splits", [(1, splits * step - 2)], split=step)


def _problem(
    form, family, dim, prefill_tile, decode_tile, name, sequences, *, kv_heads=1, **options
):
    options = form | options
    group, is_small = options.pop("group", 4), options.pop("is_small", False)
    loud_key, split = options.pop("loud_key", None), options.pop("split", None)
    made = PagedProblem(sequences, heads=group * kv_heads, kv_heads=kv_heads, dim=dim, **options)
    if loud_key is not None:  # For every query, it scores far above the keys of the edge tiles.
        made.query[..., 0], made.keys[0][loud_key, :, 0] = 8, 32 * dim**0.5
    arguments = made.arguments() | {"prefill_tile": prefill_tile, "decode_tile": decode_tile}
    if not is_small:
        arguments |= _far_apart(arguments["key_cache"], arguments["value_cache"])
    work = Work(family, dim, group, made.window, options.get("new_tokens", False), split)
    multiplications = kv_heads * work.of_batch(sequences, prefill_tile, decode_tile)
    multiplications *= 1 if loud_key is None else 2
    call = functools.partial(paged_attention, **arguments)
    return Problem(name, call, made.answer(), made.answer(sizes=True), multiplications)


def _far_apart(keys, values):
    """The same pages, with the last one past 4 GiB. The system backs only what is touched.

    From 2 GiB Triton compiles another variant, and from 4 GiB a 32-bit offset would wrap.
    """
    pages, size = len(keys), keys[0].numel()
    key_strides, value_strides = keys.stride()[1:], values.stride()[1:]
    if keys.ndim == 4:  # A slot's stride selects a variant, so each has room for as many heads.
        _, slots, _, dim = keys.shape
        size, key_strides = slots * _HEADS_IN_SLOT * dim, (_HEADS_IN_SLOT * dim, dim, 1)
        value_strides = key_strides
    apart = round_up(2**31 // (pages - 1) + 1, 16)
    memory = keys.new_empty((pages - 1) * apart + 2 * size)
    memory.as_strided((pages, 2 * size), (apart, 1)).fill_(torch.nan)
    return {
        "key_cache": memory.as_strided(keys.shape, (apart, *key_strides)).copy_(keys),
        "value_cache": memory.as_strided(values.shape, (apart, *value_strides), size).copy_(values),
    }
