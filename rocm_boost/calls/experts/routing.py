"""Which rows go to which expert, in the form that a fused MoE kernel reads."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    """A *row* is one token's use of one expert. Rows are dealt into blocks of one expert each."""

    rows: Tensor | None
    """Block after block, padded with the count of rows. None if block `i` holds only row `i`."""
    experts: Tensor
    """One for each block. -1 is an expert of another rank."""
    length: Tensor
    """How much of `rows` is in use, as one number on the device."""


def aligned(chosen: Tensor, experts: int, block: int) -> Routing:
    """For `chosen`, the [tokens, top_k] experts of each token."""
    chosen, count = chosen.flatten().long(), chosen.numel()
    # The size that the hosts give it, on which Triton specialises their kernel.
    size = count * block if count < experts else count + experts * (block - 1)
    loads = torch.bincount(chosen, minlength=experts)
    padding = -loads % block
    ends = (loads + padding).cumsum(0)
    owners, order = chosen.sort(stable=True)
    places = torch.arange(count, device=chosen.device) + (padding.cumsum(0) - padding)[owners]
    rows = chosen.new_full((size,), count).index_put_((places,), order)
    starts = torch.arange(0, size, block, device=chosen.device)
    by_block = torch.searchsorted(ends, starts, right=True)
    by_block = by_block.masked_fill(by_block == experts, -1)
    return Routing(rows.int(), by_block.int(), ends[-1:].int())


def unsorted(chosen: Tensor, block: int) -> Routing:
    """A block for each row, which hosts use where few tokens would share an expert."""
    chosen = chosen.flatten().int()
    return Routing(None, chosen, chosen.new_full((1,), chosen.numel() * block))
