"""Cuts the blocks of a fused MoE kernel's rows into shorter ones, and drops those left empty.

A block holds the rows of one expert, and is as high as the kernel's tile. With many experts, most
of a high block is padding. Nothing here waits for the GPU, so a graph can hold it.
"""

# Triton reads annotations as instructions to its compiler, so most arguments must have none.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl
from torch import Tensor

from rocm_boost.ops.launch import Launch

_ROWS_AT_A_TIME = 4096


@triton.jit(do_not_specialize=["count", "size"])
def split_kernel(
    rows,
    experts,
    length,
    new_rows,
    new_experts,
    new_length,
    count,
    size,
    OLD: tl.constexpr,
    NEW: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    # One program, since each block's place depends on all those before it.
    end = tl.minimum(tl.load(length), size)
    within = tl.arange(0, NEW)[None, :]
    start, kept = 0, 0
    while start < end:
        firsts = start + tl.arange(0, BLOCKS) * NEW
        places = firsts[:, None] + within
        blocks = tl.load(rows + places, mask=places < end, other=count)
        is_used = tl.min(blocks, 1) < count
        used = is_used.to(tl.int32)
        targets = kept + tl.cumsum(used, 0) - 1
        tl.store(new_rows + targets[:, None] * NEW + within, blocks, mask=is_used[:, None])
        owners = tl.load(experts + firsts // OLD, mask=is_used)
        tl.store(new_experts + targets, owners, mask=is_used)
        kept += tl.sum(used, 0)
        start += BLOCKS * NEW
    tl.store(new_length, kept * NEW)


def split(
    rows: Tensor, experts: Tensor, length: Tensor, *, count: int, old: int, new: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The same three tensors for blocks of `new` rows, which must divide `old`.

    `rows[:length]` holds each number below `count` at most once. Larger ones are padding.
    """
    size = rows.numel()
    blocks = min(count, -(-size // new))
    result = rows.new_empty(blocks * new), experts.new_empty(blocks), length.new_empty(1)
    args = (rows, experts, length, *result, count, size, old, new, _ROWS_AT_A_TIME // new)
    Launch(split_kernel, 1, args, {"num_warps": 8}).run(rows.get_device())
    return result
