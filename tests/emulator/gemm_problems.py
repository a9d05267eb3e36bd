"""The GEMM's problems. Their sizes follow the tile, so that each tile meets its own edges."""

import functools

from rocm_boost.ops import gemm, tiles
from tests.emulator.problem import Problem, random_tensors, round_up


def settings(family, *, dtype):
    """Every tile. Then the first again, for a weight that lies transposed in memory."""
    shipped = tiles.gemm_tiles(family)
    plain = [{"dtype": dtype, "tile": tile} for tile in shipped]
    return [*plain, {"dtype": dtype, "tile": shipped[0], "layout": "transposed"}]


def aligned(dtype, tile, layout="plain"):
    """A layer like most real ones: vector loads, and a pipelined loop with no remainder."""
    m, n, k = tile.block_m + 3, 2 * tile.block_n, _looping_depth(tile)
    x, weight = random_tensors(dtype, (m, k), (n, k))
    yield _problem("rows that end inside a tile", x, weight, None, tile, layout)


def odd_sizes(dtype, tile, layout="plain"):
    """Nothing is aligned, and the columns and K both end inside a tile."""
    m, n, k = tile.block_m, tile.block_n - 11, _looping_depth(tile) + 13
    x, weight, bias = random_tensors(dtype, (m, k), (n, k), (n,))
    yield _problem("rows that end on a tile's edge", x, weight, bias, tile, layout)


def _looping_depth(tile):
    """A K with 192 matrix instructions for each wave. LLVM unrolls a much shorter loop whole."""
    return 192 * 16**3 * tile.warps // (tile.block_m * tile.block_n)


def _problem(name, x, weight, bias, tile, layout):
    if layout == "transposed":
        weight = weight.T.contiguous().T
    answer = x.double() @ weight.double().T + (0 if bias is None else bias.double())
    # Half a unit for the last rounding, and a little for the sum in float32.
    size = answer.abs() / 2 + x.double().abs() @ weight.double().abs().T * 1e-3
    call = functools.partial(gemm.linear, x, weight, bias, tile=tile)
    (m, n), k = answer.shape, x.shape[1]
    work = round_up(m, tile.block_m) * round_up(n, tile.block_n) * round_up(k, tile.block_k)
    return Problem(name, call, answer, size, work)
