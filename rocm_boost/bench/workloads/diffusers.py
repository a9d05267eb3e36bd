"""Workloads for Diffusers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rocm_boost.bench.workloads import Job, reference, require
from rocm_boost.bench.workloads.inputs import Inputs

__all__ = ["attention", "masked_attention", "processor", "qwen_attention", "vae_attention"]


def attention(
    inputs: Inputs,
    *,
    tokens: int,
    keys: int | None = None,
    heads: int,
    head_dim: int,
    batch: int = 1,
    causal: bool = False,
) -> Job:
    """The dispatcher that most attention processors call."""
    host = require("diffusers.models.attention_dispatch", "dispatch_attention_fn")
    query = inputs.normal(batch, tokens, heads, head_dim)
    key, value = (inputs.normal(batch, keys or tokens, heads, head_dim) for _ in range(2))
    return Job(
        lambda: host.dispatch_attention_fn(query, key, value, is_causal=causal),
        lambda: reference.batch_attention(query, key, value, causal=causal),
    )


def masked_attention(
    inputs: Inputs,
    *,
    tokens: int,
    padding: tuple[int, int],
    heads: int,
    head_dim: int,
    as_chroma: bool = False,
) -> Job:
    """The dispatcher, with the keys from `padding[0]` to `padding[1]` masked.

    Most models pass a boolean for each key. Chroma passes a 1 or a 0 to add to each score.
    """
    host = require("diffusers.models.attention_dispatch", "dispatch_attention_fn")
    query, key, value = (inputs.normal(1, tokens, heads, head_dim) for _ in range(3))
    seen = torch.ones(1, tokens, dtype=torch.bool, device=inputs.device)
    seen[:, slice(*padding)] = False
    bias = (seen & seen.T).to(inputs.dtype) if as_chroma else seen.to(inputs.dtype).log()
    mask = (bias if as_chroma else seen)[None, None]
    return Job(
        lambda: host.dispatch_attention_fn(query, key, value, attn_mask=mask),
        lambda: reference.attention(query[0], key[0], value[0], bias=bias)[None],
    )


def qwen_attention(
    inputs: Inputs,
    *,
    tokens: int,
    prefix: int = 0,
    heads: int = 32,
    head_dim: int = 128,
    batch: int = 1,
) -> Job:
    """Qwen-Image-2.1's attention layer, with `prefix` keys cached by an earlier step."""
    host = require("diffusers.models.transformers.transformer_qwenimage21", "QwenImage21Attention")
    with torch.device("meta"):
        layer = host.QwenImage21Attention(heads * head_dim, heads, head_dim)
    layer = inputs.with_weights(layer)
    x = inputs.normal(batch, tokens, heads * head_dim)
    cached_key, cached_value = (inputs.normal(batch, prefix, heads, head_dim) for _ in range(2))
    cache = host.QwenImage21KVLayerCache()
    cache.store(cached_key, cached_value)
    options = {"layer_cache": cache, "kv_cache_mode": "cached"} if prefix else {}

    def expected() -> Tensor:
        query, key, value = _project_heads(layer, x)
        key = torch.cat([cached_key.double(), _rms_norm(layer.norm_k, key)], dim=1)
        value = torch.cat([cached_value.double(), value], dim=1)
        return _attend(layer, _rms_norm(layer.norm_q, query), key, value)

    return Job(lambda: layer(x, **options), expected)


def processor(inputs: Inputs, *, tokens: int, heads: int, head_dim: int, batch: int = 1) -> Job:
    """The processor of SD 1.5 and SDXL, which calls SDPA itself."""
    host = require("diffusers.models.attention_processor", "Attention", "AttnProcessor2_0")
    with torch.device("meta"):
        layer = host.Attention(
            heads * head_dim, heads=heads, dim_head=head_dim, processor=host.AttnProcessor2_0()
        )
    layer = inputs.with_weights(layer)
    x = inputs.normal(batch, tokens, heads * head_dim)
    return Job(lambda: layer(x), lambda: _attend(layer, *_project_heads(layer, x)))


def vae_attention(inputs: Inputs, *, side: int, channels: int) -> Job:
    """The one wide head in the middle of AutoencoderKL's decoder, on a square latent."""
    host = require("diffusers.models.autoencoders.vae", "Decoder")
    with torch.device("meta"):
        decoder = host.Decoder(block_out_channels=(channels,))
    layer = inputs.with_weights(decoder.mid_block.attentions[0])
    # The layer normalises its input and then adds it back: a large one would hide the attention.
    x = inputs.normal(1, channels, side, side, std=0.01)

    def expected() -> Tensor:
        norm = layer.group_norm
        groups = x.double().view(norm.num_groups, -1)
        groups = groups - groups.mean(-1, keepdim=True)
        groups = groups / (groups.square().mean(-1, keepdim=True) + norm.eps).sqrt()
        pixels = groups.view(1, channels, -1).mT * norm.weight + norm.bias
        return _attend(layer, *_project_heads(layer, pixels)).mT.reshape(x.shape) + x

    return Job(lambda: layer(x), expected)


def _project_heads(layer: Any, x: Tensor) -> list[Tensor]:
    return [
        reference.project(projection, x).view(*x.shape[:2], layer.heads, -1)
        for projection in (layer.to_q, layer.to_k, layer.to_v)
    ]


def _attend(layer: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    attended = reference.batch_attention(query, key, value)
    return reference.project(layer.to_out[0], attended.flatten(2))


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    normalised: Tensor = x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt() * norm.weight
    return normalised
