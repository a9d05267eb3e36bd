"""Workloads for SGLang."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rocm_boost.bench.workloads import HostMissing, Job, reference, require
from rocm_boost.bench.workloads.inputs import Inputs

__all__ = ["linear", "vision_prefill"]


def linear(inputs: Inputs, *, m: int, n: int, k: int, bias: bool = True) -> Job:
    """A diffusion model's linear layer: [m, k] by the transpose of [n, k]."""
    host = require("sglang.multimodal_gen.runtime.layers.linear", "UnquantizedLinearMethod")
    method = host.UnquantizedLinearMethod()
    layer = torch.nn.Module()
    weight = torch.nn.Parameter(inputs.normal(n, k, std=k**-0.5), requires_grad=False)
    layer.register_parameter("weight", weight)
    x = inputs.normal(m, k)
    offset = inputs.normal(n) if bias else None
    return Job(lambda: method.apply(layer, x, offset), lambda: reference.linear(x, weight, offset))


def vision_prefill(
    inputs: Inputs, *, lengths: Sequence[int], heads: int, head_dim: int, causal: bool = False
) -> Job:
    """The Triton attention of vision towers, over images of these token counts."""
    host = _prefill_module()
    query, key, value = (inputs.normal(sum(lengths), heads, head_dim) for _ in range(3))
    out = inputs.output(*query.shape)
    starts, counts, longest = inputs.offsets(lengths)[:-1], inputs.integers(lengths), max(lengths)

    def run() -> Tensor:
        host.context_attention_fwd(
            query, key, value, out, starts, counts, longest, is_causal=causal
        )
        return out

    return Job(
        run, lambda: reference.packed_attention(query, key, value, lengths, lengths, causal=causal)
    )


def _prefill_module() -> Any:
    try:
        return require("sglang.kernels.ops.attention.prefill_attention", "context_attention_fwd")
    except HostMissing as missing:
        try:
            older = "sglang.srt.layers.attention.triton_ops.prefill_attention"
            return require(older, "context_attention_fwd")
        except HostMissing:
            raise missing from missing.__cause__
