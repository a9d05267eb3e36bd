"""The multiplications that paged attention should make for one key head, padding included."""

from typing import NamedTuple

from rocm_boost.ops import tiles
from tests.emulator.problem import round_up

_DECODE_ROWS = 16


class Work(NamedTuple):
    family: str
    dim: int
    group: int
    window: int | None
    new_tokens: bool
    split: int | None
    """The keys in a decode split. It matters only where one ends among the new tokens."""

    def of_batch(self, sequences, prefill_tile, decode_tile):
        longest, total = max(count for count, _ in sequences), 0
        for count, length in sequences:
            is_decode = longest <= tiles.MAX_DECODE_QUERIES or count == 1
            tile = decode_tile if is_decode else prefill_tile
            rows = _DECODE_ROWS if is_decode else tile.block_m
            for first in range(0, count * self.group, rows):
                last = min(first + rows, count * self.group) - 1
                low = max(length - count + first // self.group + 1 - (self.window or length), 0)
                high = length - count + last // self.group + 1
                steps = self._steps(count, length, low, high, tile.block_n)
                total += steps * self._of_step(rows, tile.block_n, tile.warps)
        return total

    def _steps(self, count, length, low, high, step):
        """The tiles that hold the keys from `low` to `high`. New tokens have tiles of their own."""
        if not self.new_tokens or count == 1:
            return _tiles(low, high, step)
        context, split = length - count, self.split or length
        steps = _tiles(low, context, step)
        for first in range(0, high, split):
            steps += _tiles(
                max(low, context, first) - context, min(high, first + split) - context, step
            )
        return steps

    def _of_step(self, rows, keys, warps):
        """Warps share out the rows, 16 at a time, and then the columns of the values.

        Those that are left with no share of a product repeat another warp's.
        """
        parts = [width for width in tiles.split_head_dim(self.dim) if width]
        strip = tiles.scoring_strip(self.family, self.dim, rows)
        scored = round_up(self.dim, strip) if strip else sum(parts)
        totals = sum(max(rows * width, 256 * warps) for width in parts)
        return keys * (max(rows, 16 * warps) * scored + totals)


def _tiles(low, high, step):
    return round_up(high, step) // step - low // step if low < high else 0
