"""Workloads that call torch itself, as a program does that uses no other host."""

from __future__ import annotations

import torch

from rocm_boost.bench.workloads import Job, convolutions, reference
from rocm_boost.bench.workloads.inputs import Inputs

__all__ = ["conv3d", "sdpa"]


def sdpa(inputs: Inputs, *, tokens: int, heads: int, head_dim: int) -> Job:
    tensors = [inputs.normal(1, tokens, heads, head_dim) for _ in range(3)]
    query, key, value = (tensor.transpose(1, 2) for tensor in tensors)
    return Job(
        lambda: torch.nn.functional.scaled_dot_product_attention(query, key, value),
        lambda: reference.batch_attention(*tensors).transpose(1, 2),
    )


def conv3d(inputs: Inputs, *, channels: int, frames: int, height: int, width: int) -> Job:
    """On an input that is padded already, as ComfyUI's causal layers make it."""
    layer = convolutions.with_weights(inputs, torch.nn.Conv3d(channels, channels, 3, device="meta"))
    x = inputs.normal(1, channels, frames + 2, height + 2, width + 2)
    return Job(lambda: layer(x), lambda: convolutions.reference(x, layer))
