"""Attention written out as two matrix products, so that no fused kernel can be chosen for it."""

from __future__ import annotations

import contextlib
import math

import torch
from torch import Tensor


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
) -> Tensor:
    """SDPA's result from SDPA's arguments, in fp32 and `rows` queries at a time.

    Without gradients, memory is linear in the token count. `rows=None` takes all queries at once,
    which a tracer needs: a loop would tie its graph to one length.
    """
    _check(query, key, value, mask, dropout_p, grouped)
    with _without_autocast(query.device.type):
        wide = torch.promote_types(query.dtype, torch.float32)
        # Contiguous, or each product would copy them again.
        key, value = (
            t.to(wide, memory_format=torch.contiguous_format).contiguous() for t in (key, value)
        )
        if grouped:
            key = key.repeat_interleave(query.size(-3) // key.size(-3), -3)
            value = value.repeat_interleave(query.size(-3) // value.size(-3), -3)
        factor = 1 / math.sqrt(query.size(-1)) if scale is None else scale
        if rows is None:
            whole = _attend(query.to(wide) * factor, key, value, mask, dropout_p, causal, 0)
            return whole.to(query.dtype)

        output = None
        for start in range(0, max(query.size(-2), 1), rows):
            part = slice(start, start + rows)
            shared = mask is None or mask.ndim < 2 or mask.size(-2) == 1
            piece = _attend(
                query[..., part, :].to(wide) * factor,
                key,
                value,
                mask if shared or mask is None else mask[..., part, :],
                dropout_p,
                causal,
                start,
            )
            if output is None:
                shape = (*piece.shape[:-2], query.size(-2), piece.size(-1))
                output = torch.empty_like(query) if shape == query.shape else query.new_empty(shape)
            output[..., part, :] = piece
        assert output is not None
        return output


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
