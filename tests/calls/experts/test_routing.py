"""Dealing rows into blocks, and cutting those into shorter ones, against plain Python."""

import pytest
import torch

from rocm_boost.calls.experts import routing
from rocm_boost.ops import expert_blocks
from tests.rig.moe import blocks_of, dealt


def choices(tokens, experts, device):
    """Skewed, so that some experts have many blocks and some have none."""
    odds = torch.arange(experts, dtype=torch.float).pow(2).expand(tokens, -1)
    return odds.multinomial(2, generator=torch.Generator().manual_seed(0)).to(device)


@pytest.mark.parametrize(("tokens", "experts", "block"), [(1, 8, 16), (64, 3, 64), (300, 40, 32)])
def test_aligned(tokens, experts, block, device):
    chosen = choices(tokens, experts, device)
    assert blocks_of(*routing.aligned(chosen, experts, block), block) == dealt(chosen, block)


@pytest.mark.parametrize(
    ("tokens", "experts", "old", "new"),
    [(1, 8, 64, 16), (64, 3, 64, 32), (300, 40, 32, 16), (2500, 50, 128, 32)],
)
def test_split_gives_what_dealing_into_short_blocks_would(tokens, experts, old, new, device):
    chosen = choices(tokens, experts, device)
    rows, owners, length = routing.aligned(chosen, experts, old)
    rows[int(length) :] = 0  # Past its length, a host's buffer may hold anything.
    owners[owners == experts - 1] = -1  # An expert of another rank, whose rows must be zeroed.
    short = expert_blocks.split(rows, owners, length, count=chosen.numel(), old=old, new=new)
    expected = [(-1 if e == experts - 1 else e, block) for e, block in dealt(chosen, new)]
    assert blocks_of(*short, new) == expected
