"""Workloads for Diffusers' rotary embeddings."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_boost.bench.workloads import Job, require
from rocm_boost.bench.workloads.inputs import Inputs

__all__ = ["qwen", "shared"]


def shared(inputs: Inputs, *, tokens: int, heads: int, head_dim: int) -> Job:
    """As FLUX calls it: with each cosine and sine twice over, in float32."""
    host = require("diffusers.models.embeddings", "apply_rotary_emb")
    x, turns = inputs.normal(1, tokens, heads, head_dim), _turns(inputs, tokens, head_dim)
    tables = tuple(part.repeat_interleave(2, -1) for part in (turns.real, turns.imag))
    return Job(lambda: host.apply_rotary_emb(x, tables, sequence_dim=1), lambda: _turned(x, turns))


def qwen(inputs: Inputs, *, tokens: int, heads: int, head_dim: int) -> Job:
    """As Qwen-Image calls its own: with a complex table."""
    host = require("diffusers.models.transformers.transformer_qwenimage", "apply_rotary_emb_qwen")
    x, turns = inputs.normal(1, tokens, heads, head_dim), _turns(inputs, tokens, head_dim)
    return Job(
        lambda: host.apply_rotary_emb_qwen(x, turns, use_real=False), lambda: _turned(x, turns)
    )


def _turns(inputs: Inputs, tokens: int, head_dim: int) -> Tensor:
    angles = inputs.normal(tokens, head_dim // 2, std=3).float()
    return torch.complex(angles.cos(), angles.sin())


def _turned(x: Tensor, turns: Tensor) -> Tensor:
    a, b = x[..., ::2].double(), x[..., 1::2].double()
    cos, sin = turns.real[:, None], turns.imag[:, None]
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(3)
