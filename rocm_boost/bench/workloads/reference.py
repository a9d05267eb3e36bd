"""The right answers: plain float64 arithmetic, a piece at a time so that full sizes fit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

PIECE = 2**24
"""Elements in the largest temporary: 128 MiB of float64."""


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    columns = weight.double().T
    out = columns.new_empty(len(rows), len(weight))
    step = max(1, PIECE // max(weight.shape))
    for piece, target in zip(torch.split(rows, step), torch.split(out, step), strict=True):
        target.copy_(piece.double() @ columns)
    if bias is not None:
        out += bias
    return out.view(*x.shape[:-1], -1)


def project(layer: Any, x: Tensor) -> Tensor:
    """What the linear layer `layer` should give."""
    return linear(x, layer.weight, layer.bias)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    first: int = 0,
    bias: Tensor | None = None,
) -> Tensor:
    """Attention over one sequence, laid out [tokens, heads, head_dim].

    The first query stands at key `first`. A query sees keys less than `window` away from it.
    `bias` is added to each head's scores, and has one row or one for each query.
    """
    tokens, heads, head_dim = query.shape
    group = heads // key.shape[1]
    out = torch.empty(query.shape, dtype=torch.float64, device=query.device)
    key_at = torch.arange(len(key), device=query.device)
    query_at = torch.arange(first, first + tokens, device=query.device)
    step = max(1, PIECE // len(key))
    for head in range(heads):
        keys, values = key[:, head // group].double(), value[:, head // group].double()
        for start in range(0, tokens, step):
            rows = slice(start, start + step)
            scores = query[rows, head].double() @ keys.T * head_dim**-0.5
            if bias is not None:
                scores += bias.expand(tokens, -1)[rows]
            if causal:
                scores.masked_fill_(key_at > query_at[rows, None], -torch.inf)
            if window is not None:
                scores.masked_fill_((key_at - query_at[rows, None]).abs() >= window, -torch.inf)
            out[rows, head] = scores.softmax(-1) @ values
    return out


def batch_attention(query: Tensor, key: Tensor, value: Tensor, *, causal: bool = False) -> Tensor:
    """Attention laid out [batch, tokens, heads, head_dim]."""
    sequences = zip(query, key, value, strict=True)
    return torch.stack([attention(q, k, v, causal=causal) for q, k, v in sequences])


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: Sequence[int],
    key_lengths: Sequence[int],
    *,
    causal: bool,
    window: int | None = None,
) -> Tensor:
    """Attention over sequences laid end to end. Each one's queries are its last tokens."""
    queries = torch.split(query, list(lengths))
    keys, values = torch.split(key, list(key_lengths)), torch.split(value, list(key_lengths))
    return torch.cat(
        [
            attention(q, k, v, causal=causal, window=window, first=len(k) - len(q))
            for q, k, v in zip(queries, keys, values, strict=True)
        ]
    )
