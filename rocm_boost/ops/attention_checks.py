"""What our attention kernel asks of its tensors. Each check raises ValueError with the cause."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_boost.ops.launch import check_operands

MIN_HEAD_DIM = 16
MAX_HEAD_DIM = 256

Spans = tuple[Tensor, Tensor, Tensor, Tensor]
"""The starts and lengths of a packed batch's queries, then those of its keys."""


def check_dense(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> None:
    check_operands(query=query, key=key, value=value)
    _check_shapes(query, key, value, ("batch", "heads", "tokens", "head_dim"))
    if query.shape[0] != key.shape[0]:
        raise ValueError(f"query has a batch of {query.shape[0]}, but key has {key.shape[0]}")
    if mask is not None:
        _check_mask(mask, query, key)


def _check_mask(mask: Tensor, query: Tensor, key: Tensor) -> None:
    if not isinstance(mask, Tensor):
        raise ValueError(f"mask must be a tensor, not {type(mask).__name__}")
    if mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise ValueError(f"mask must be boolean, float32 or {query.dtype}, not {mask.dtype}")
    if mask.device != query.device:
        raise ValueError(f"mask is on {mask.device}, but query is on {query.device}")
    if mask.requires_grad and torch.is_grad_enabled():
        raise ValueError("mask needs gradients, which this kernel lacks: use torch.no_grad()")
    scores = (*query.shape[:3], key.shape[2])
    pairs = zip(mask.shape[::-1], scores[::-1], strict=False)
    if mask.ndim > 4 or any(size != 1 and size != whole for size, whole in pairs):
        raise ValueError(f"mask of shape {tuple(mask.shape)} does not broadcast to {scores}")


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
