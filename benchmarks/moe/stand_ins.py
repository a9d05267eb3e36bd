"""The compiled ops that vLLM's MoE and FP8 layers call, written in torch. Import it before vLLM.

None waits for the GPU, so a graph can hold them. They are slow: time only the Triton kernels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.engine.stand_ins import IN_USE


def topk_softmax(
    shares: Tensor,
    chosen: Tensor,
    _: Tensor,
    scores: Tensor,
    renormalize: bool = False,
    **__: object,
) -> None:
    best, indices = scores.float().softmax(1).topk(chosen.size(1))
    shares.copy_(best / best.sum(1, keepdim=True) if renormalize else best)
    chosen.copy_(indices)


def moe_align_block_size(
    chosen: Tensor,
    experts: int,
    block: int,
    rows: Tensor,
    owners: Tensor,
    length: Tensor,
    expert_map: Tensor | None = None,
    _: None = None,
) -> None:
    chosen, count = chosen.flatten().long(), chosen.numel()
    if expert_map is not None:
        chosen = torch.where(chosen < 0, chosen, expert_map[chosen])
    # Rows that go nowhere are dealt to one more expert, whose blocks are then cut off.
    sorted_experts, order = chosen.masked_fill(chosen < 0, experts).sort(stable=True)
    loads = chosen.new_zeros(experts + 1).index_add_(0, sorted_experts, torch.ones_like(chosen))
    padding = -loads % block
    ends = (loads + padding).cumsum(0)[:-1]
    places = torch.arange(count, device=rows.device) + (padding.cumsum(0) - padding)[sorted_experts]
    places = places.masked_fill(sorted_experts == experts, len(rows))
    rows.copy_(order.new_full((len(rows) + 1,), count).scatter_(0, places, order)[:-1])
    starts = torch.arange(len(owners), device=rows.device) * block
    found = torch.searchsorted(ends, starts, right=True)
    owners.copy_(found.masked_fill(found == experts, -1))
    length.copy_(ends[-1:])


def moe_sum(
    x: Tensor, output: Tensor, chosen: Tensor | None = None, expert_map: Tensor | None = None
) -> None:
    if chosen is not None and expert_map is not None:
        x = x.masked_fill(((chosen < 0) | (expert_map[chosen.long()] < 0))[..., None], 0)
    output.copy_(x.sum(1))


def gated(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def silu_and_mul(output: Tensor, x: Tensor) -> None:
    output.copy_(gated(x))


def quantise(output: Tensor, x: Tensor, scales: Tensor, *_: object, **__: object) -> None:
    """With as many groups in a row as `scales` has columns."""
    groups, top = x.float().unflatten(-1, (scales.size(-1), -1)), torch.finfo(output.dtype).max
    scales.copy_(groups.abs().amax(-1).clamp(min=1e-10) / top)
    output.copy_((groups / scales[..., None]).clamp(-top, top).flatten(-2))


def per_token_group_fp8_quant(x: Tensor, output: Tensor, scales: Tensor, *_: object) -> None:
    quantise(output, x, scales)


def silu_and_mul_per_block_quant(output: Tensor, x: Tensor, scales: Tensor, *_: object) -> None:
    quantise(output, gated(x.float()), scales)


if IN_USE:
    from vllm import _custom_ops

    for wrapper in (topk_softmax, moe_align_block_size, moe_sum):
        setattr(_custom_ops, wrapper.__name__, wrapper)
    library = torch.library.Library("_C", "IMPL")
    library.impl("dynamic_per_token_scaled_fp8_quant", quantise, "CompositeExplicitAutograd")
    for op in (silu_and_mul, per_token_group_fp8_quant, silu_and_mul_per_block_quant):
        library.impl(op.__name__, op, "CompositeExplicitAutograd")
