"""torch's own attention, a few hundred queries at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def chunked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    rows: int,
    scale: float | None = None,
    grouped: bool = False,
    sdpa: Callable[..., Tensor] = torch._C._nn.scaled_dot_product_attention,
) -> Tensor:
    """Unmasked SDPA on `[batch, heads, tokens, head_dim]`; each chunk sees every key."""
    # One buffer: concatenating the chunks would hold the output twice.
    output = torch.empty_like(query)
    # Only what differs from SDPA's defaults: a program's own SDPA may know few keywords.
    options: dict[str, Any] = {} if scale is None else {"scale": scale}
    if grouped:
        options["enable_gqa"] = True
    for part, target in zip(torch.split(query, rows, 2), torch.split(output, rows, 2), strict=True):
        target.copy_(sdpa(part, key, value, **options))
    return output
