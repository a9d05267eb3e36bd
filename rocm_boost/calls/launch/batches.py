"""Seeded batches of sequences, for the attention kernels that take them laid end to end."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from rocm_boost.calls.seeds import Seeds

WIDEST_TILE = 256


def lengths(sizes: Mapping[str, int]) -> list[int]:
    """Uneven ones, for a `PrefillSpec`'s sizes. The first is the longest."""
    tokens, others, longest = sizes["tokens"], sizes["sequences"] - 1, sizes["longest"]
    first = max(1, min(longest, tokens - others))
    each, more = divmod(min(tokens - first, others * first), others or 1)
    rest = [each + (number < more) for number in range(others)]
    for giver in range(0, others - 1, 2):
        moved = min(rest[giver] // 3, first - rest[giver + 1])
        rest[giver] -= moved
        rest[giver + 1] += moved
    return [first, *rest]


def starts(counts: Sequence[int]) -> list[int]:
    """Where each sequence starts, and then where the last one ends."""
    return list(itertools.accumulate(counts, initial=0))


def with_contexts(counts: Sequence[int]) -> list[int]:
    """Whole lengths, where every other sequence has cached tokens that end inside a page."""
    return [count + (0 if number % 2 else count // 2 + 7) for number, count in enumerate(counts)]


def page_table(seeds: Seeds, like: Tensor, totals: Sequence[int], page: int) -> tuple[Tensor, int]:
    """Pages out of order, and how many a cache of their own needs."""
    counts = [-(-total // page) for total in totals]
    # Kernels read the table a whole tile at a time, so it is wider than any sequence needs.
    width = -(-(max(counts) + WIDEST_TILE // page + 1) // 16) * 16
    table = like.new_zeros(len(counts), width)
    for row, pages in zip(table, seeds.shuffled(sum(counts)).split(counts), strict=True):  # type: ignore[no-untyped-call]
        row[: len(pages)] = pages
    return table, sum(counts)
