"""Attention written out as two matrix products, so that no fused kernel can be chosen for it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_Block = tuple[slice, ...]


def unfused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
    grouped: bool = False,
    *,
    rows: int | None = 512,
    scores: int | None = None,
    recompute: bool = False,
) -> Tensor:
    """SDPA's result from SDPA's arguments, in fp32 and `rows` queries at a time.

    Without gradients, memory is linear in the token count; with `recompute`, also with them. A
    piece holds at most `scores` scores, or else one query's. `rows=None` takes all queries at once,
    which a tracer needs: a loop would tie its graph to one length.
    """
    _check(query, key, value, mask, dropout_p, grouped)
    factor = 1 / math.sqrt(query.size(-1)) if scale is None else scale
    wide = torch.promote_types(query.dtype, torch.float32)
    with _without_autocast(query.device.type):
        if rows is None:
            key, value = (_widened(tensor, query, wide, grouped) for tensor in (key, value))
            whole = _attend(query.to(wide) * factor, key, value, mask, dropout_p, causal, 0)
            return whole.to(query.dtype)

        attend = (
            functools.partial(checkpoint, _attend, use_reentrant=False) if recompute else _attend
        )
        output = None
        for heads, kv_heads in _head_blocks(query, key, value, grouped, rows, scores):
            queries, masks = query[heads], _mask_for(heads, mask, query)
            keys, values = (_widened(t[kv_heads], queries, wide, grouped) for t in (key, value))
            per_row = max(math.prod(queries.shape[:-2]) * keys.size(-2), 1)
            step = rows if scores is None else min(rows, max(scores // per_row, 1))
            for start in range(0, max(query.size(-2), 1), step):
                part = slice(start, start + step)
                shared = masks is None or masks.ndim < 2 or masks.size(-2) == 1
                piece = attend(
                    queries[..., part, :].to(wide) * factor,
                    keys,
                    values,
                    masks if shared or masks is None else masks[..., part, :],
                    dropout_p,
                    causal,
                    start,
                )
                if output is None:
                    leading = (query if heads else piece).shape[:-2]
                    shape = (*leading, query.size(-2), piece.size(-1))
                    output = (
                        torch.empty_like(query) if shape == query.shape else query.new_empty(shape)
                    )
                output[heads][..., part, :] = piece
        assert output is not None
        return output


def _widened(tensor: Tensor, query: Tensor, dtype: torch.dtype, grouped: bool) -> Tensor:
    # Contiguous, or each product would copy it again.
    tensor = tensor.to(dtype, memory_format=torch.contiguous_format).contiguous()
    return tensor.repeat_interleave(query.size(-3) // tensor.size(-3), -3) if grouped else tensor


def _head_blocks(
    query: Tensor, key: Tensor, value: Tensor, grouped: bool, rows: int, scores: int | None
) -> Iterator[tuple[_Block, _Block]]:
    """Blocks of the batch and of the query's heads, each with the same block of the key's.

    Fewer heads at a time also means that fewer keys and values are held in fp32.
    """
    per_head = min(rows, query.size(-2)) * key.size(-2)
    is_regular = (
        query.ndim == key.ndim == value.ndim == 4
        and key.shape[:3] == value.shape[:3]
        and query.size(0) == key.size(0)
        and (grouped or query.size(1) == key.size(1))
    )
    if scores is None or not is_regular or query.size(0) * query.size(1) * per_head <= scores:
        yield (), ()
        return
    batch, heads, kv_heads = query.size(0), query.size(1), key.size(1)
    group = heads // kv_heads
    entries, step = max(scores // (heads * per_head), 1), max(scores // (group * per_head), 1)
    for entry, head in itertools.product(range(0, batch, entries), range(0, kv_heads, step)):
        part = slice(entry, entry + entries)
        yield (part, slice(head * group, (head + step) * group)), (part, slice(head, head + step))


def _mask_for(block: _Block, mask: Tensor | None, query: Tensor) -> Tensor | None:
    if mask is None or not block:
        return mask
    return mask[(None,) * (4 - mask.ndim)].expand(*query.shape[:2], -1, -1)[block]


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    first_row: int,
) -> Tensor:
    scores = query @ key.transpose(-2, -1)
    if causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device)
        scores.masked_fill_(future.triu_(first_row + 1), -math.inf)
    if mask is not None:
        # Not in place, for under `vmap` the mask may be the only batched tensor.
        mask = mask.expand(scores.shape)
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask

    if (mask is None and not torch.compiler.is_compiling()) or scores.size(-1) == 0:
        return torch.dropout(scores.softmax(-1), dropout_p, train=True) @ value
    # Softmax by hand: a fully masked row must give zeros, and Inductor would turn
    # matmul-softmax-matmul back into the fused kernel.
    peak = scores.detach().amax(-1, keepdim=True)
    weights = scores.sub_(peak.masked_fill(peak == -math.inf, 0)).exp_()
    total = weights.sum(-1, keepdim=True)
    summed = torch.dropout(weights, dropout_p, train=True) @ value
    return summed / total.masked_fill(total == 0, 1)


def _check(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, grouped: bool
) -> None:
    """Refuse what SDPA refuses and widening would hide."""
    if not (query.is_floating_point() and query.dtype == key.dtype == value.dtype):
        raise ValueError("query, key and value must have the same floating-point dtype")
    if not query.device == key.device == value.device:
        raise ValueError("query, key and value must be on the same device")
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, not {dropout_p}")
    if grouped and (query.size(-3) % key.size(-3) or query.size(-3) % value.size(-3)):
        raise ValueError("the query's heads must be a multiple of the key's and the value's")
    if mask is None:
        return
    if mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise ValueError(f"a mask cannot be {mask.dtype} when the query is {query.dtype}")
    if mask.ndim >= 2 and mask.size(-2) != 1 and mask.size(-2) != query.size(-2):
        raise ValueError("the mask must have one row, or one for each query")


def _without_autocast(device_type: str) -> contextlib.AbstractContextManager[object]:
    if device_type == "meta":
        return contextlib.nullcontext()
    return torch.autocast(device_type, enabled=False)
