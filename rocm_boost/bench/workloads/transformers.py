"""Workloads for Transformers."""

from __future__ import annotations

from types import SimpleNamespace

import torch
from torch import Tensor

from rocm_boost.bench.workloads import Job, convolutions, reference, require
from rocm_boost.bench.workloads.inputs import Inputs

__all__ = ["attention", "patch_embedding", "vision_attention"]


def attention(
    inputs: Inputs,
    *,
    tokens: int,
    heads: int,
    kv_heads: int | None = None,
    head_dim: int,
    causal: bool = False,
) -> Job:
    """The function behind `attn_implementation="sdpa"`, found as models find it."""
    host = require("transformers.modeling_utils", "ALL_ATTENTION_FUNCTIONS")
    kv_heads = kv_heads or heads
    layer = torch.nn.Module()
    vars(layer).update(num_key_value_groups=heads // kv_heads, is_causal=causal)
    tensors = [inputs.normal(1, tokens, count, head_dim) for count in (heads, kv_heads, kv_heads)]
    query, key, value = (tensor.transpose(1, 2) for tensor in tensors)
    return Job(
        lambda: host.ALL_ATTENTION_FUNCTIONS["sdpa"](
            layer, query, key, value, None, dropout=0.0, scaling=head_dim**-0.5
        )[0],
        lambda: reference.batch_attention(*tensors, causal=causal),
    )


def vision_attention(inputs: Inputs, *, tokens: int, heads: int = 16, head_dim: int = 72) -> Job:
    """The attention layer of Qwen3-VL's vision tower, on one image."""
    host = require("transformers.models.qwen3_vl.modeling_qwen3_vl", "Qwen3VLVisionAttention")
    configs = require("transformers.models.qwen3_vl.configuration_qwen3_vl", "Qwen3VLVisionConfig")
    config = configs.Qwen3VLVisionConfig(
        hidden_size=heads * head_dim, num_heads=heads, attn_implementation="sdpa"
    )
    with torch.device("meta"):
        layer = host.Qwen3VLVisionAttention(config)
    layer = inputs.with_weights(layer)
    x = inputs.normal(tokens, heads * head_dim)
    angles = inputs.normal(tokens, head_dim // 2).float().repeat(1, 2)
    cos, sin = angles.cos(), angles.sin()
    # On the CPU: the layer reads it back, which would stall a GPU and break graph capture.
    bounds = torch.tensor([0, tokens], dtype=torch.int32, device="cpu")

    def rotate(vectors: Tensor) -> Tensor:
        low, high = vectors.chunk(2, dim=-1)
        return vectors * cos[:, None] + torch.cat([-high, low], dim=-1) * sin[:, None]

    def expected() -> Tensor:
        query, key, value = reference.project(layer.qkv, x).view(tokens, 3, heads, -1).unbind(1)
        attended = reference.attention(rotate(query), rotate(key), value)
        return reference.project(layer.proj, attended.flatten(1))

    return Job(lambda: layer(x, cu_seqlens=bounds, position_embeddings=(cos, sin)), expected)


def patch_embedding(inputs: Inputs, *, patches: int, width: int) -> Job:
    """The first layer of Qwen3-VL's vision tower."""
    host = require("transformers.models.qwen3_vl.modeling_qwen3_vl", "Qwen3VLVisionPatchEmbed")
    config = SimpleNamespace(patch_size=16, temporal_patch_size=2, in_channels=3, hidden_size=width)
    with torch.device("meta"):
        layer = host.Qwen3VLVisionPatchEmbed(config)
    convolutions.with_weights(inputs, layer.proj)
    pixels = inputs.normal(patches, 3, 2, 16, 16)
    return Job(
        lambda: layer(pixels.flatten(1)),
        lambda: (
            pixels.flatten(1).double() @ layer.proj.weight.flatten(1).double().T + layer.proj.bias
        ),
    )
