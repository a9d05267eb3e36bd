"""What our attention kernel asks of its tensors. Each check raises ValueError with the cause."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_boost.ops.launch import check_operands

MIN_HEAD_DIM = 16
MAX_HEAD_DIM = 256

Spans = tuple[Tensor, Tensor, Tensor, Tensor]
"""The starts and lengths of a packed batch's queries, then those of its keys."""


def check_dense(query: Tensor, key: Tensor, value: Tensor) -> None:
    check_operands(query=query, key=key, value=value)
    _check_shapes(query, key, value, ("batch", "heads", "tokens", "head_dim"))
    if query.shape[0] != key.shape[0]:
        raise ValueError(f"query has a batch of {query.shape[0]}, but key has {key.shape[0]}")


def check_packed(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, spans: Spans, max_length: int
) -> None:
    starts, lengths, key_starts, key_lengths = spans
    check_operands(query=query, key=key, value=value, out=out)
    _check_shapes(query, key, value, ("tokens", "heads", "head_dim"))
    check_spans("starts", starts, "lengths", lengths, query.device)
    check_spans("key_starts", key_starts, "key_lengths", key_lengths, query.device)
    if key_lengths.shape != lengths.shape:
        raise ValueError("key_lengths and lengths must list the same number of sequences")
    if max_length < 0:
        raise ValueError(f"max_length must not be negative, but is {max_length}")
    if out.shape != query.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but query has {tuple(query.shape)}")


def _check_shapes(query: Tensor, key: Tensor, value: Tensor, axes: tuple[str, ...]) -> None:
    q, k, v = query.shape, key.shape, value.shape
    if len(q) != len(axes) or len(k) != len(axes):
        problem = f"expected [{', '.join(axes)}]"
    elif k != v:
        problem = "key and value must have one shape"
    elif q[-1] != k[-1] or not MIN_HEAD_DIM <= q[-1] <= MAX_HEAD_DIM:
        problem = f"expected one head dim, from {MIN_HEAD_DIM} to {MAX_HEAD_DIM}"
    elif k[1] == 0 or q[1] % k[1]:
        problem = "the query's heads must be a multiple of the key's"
    else:
        return
    raise ValueError(f"{problem}: got query {tuple(q)}, key {tuple(k)} and value {tuple(v)}")


def check_spans(
    starts_name: str, starts: Tensor, lengths_name: str, lengths: Tensor, device: torch.device
) -> None:
    for name, tensor in ((starts_name, starts), (lengths_name, lengths)):
        if not (
            isinstance(tensor, Tensor)
            and tensor.ndim == 1
            and tensor.dtype in (torch.int32, torch.int64)
            and tensor.device == device
        ):
            raise ValueError(f"{name} must be a 1-D int32 or int64 tensor on {device}")
    if not 0 <= starts.shape[0] - lengths.shape[0] <= 1:
        raise ValueError(f"{starts_name} must have as many entries as {lengths_name}, or one more")
