"""The problems of the kernel that cuts a fused MoE kernel's blocks of rows."""

import torch

from rocm_boost.ops import expert_blocks
from tests.emulator.problem import Problem


def settings(family):
    """It has no tiles. Each pair of heights is another variant."""
    return [{"old": 64, "new": 16}, {"old": 128, "new": 32}]


def split(old, new):
    """More rows than one pass takes, in blocks that are filled to every height."""
    filled = torch.arange(100) * 7 % (old + 1)
    count, is_real = int(filled.sum()), torch.arange(old) < filled[:, None]
    rows = torch.full(is_real.shape, count, dtype=torch.int32)
    rows[is_real] = torch.arange(count, dtype=torch.int32).flip(0)
    experts, length = torch.arange(len(rows), dtype=torch.int32), (len(rows) - 1) * old

    blocks = rows[:-1].view(-1, new)  # The last block lies past the length.
    is_used = (blocks < count).any(1)
    kept, owners = blocks[is_used].flatten(), experts[:-1].repeat_interleave(old // new)[is_used]
    answer = torch.cat([kept, owners, torch.tensor([len(kept)])]).double()

    def call():
        tensors = (rows.flatten(), experts, rows.new_tensor([length]))
        cut, cut_experts, cut_length = expert_blocks.split(*tensors, count=count, old=old, new=new)
        return torch.cat([cut[: len(kept)], cut_experts[: len(owners)], cut_length]).double()

    yield Problem("blocks of every height", call, answer, torch.zeros_like(answer), 0)
