"""torch's own attention, a few hundred queries at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rocm_boost.ops.attention_mask_layout import part_of


def chunked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    rows: int,
    scale: float | None = None,
    grouped: bool = False,
    sdpa: Callable[..., Tensor] = torch._C._nn.scaled_dot_product_attention,
) -> Tensor:
    """SDPA on `[batch, heads, tokens, head_dim]`; each chunk sees every key."""
    # One buffer: concatenating the chunks would hold the output twice.
    output = torch.empty_like(query)
    # Only what differs from SDPA's defaults: a program's own SDPA may know few keywords.
    options: dict[str, Any] = {} if scale is None else {"scale": scale}
    if grouped:
        options["enable_gqa"] = True
    for first in range(0, query.size(2), rows):
        part = slice(first, first + rows)
        if mask is not None:
            options["attn_mask"] = part_of(mask, slice(None), slice(None), part)
        output[:, :, part] = sdpa(query[:, :, part], key, value, **options)
    return output
