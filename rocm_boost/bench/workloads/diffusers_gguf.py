"""Workloads for Diffusers' GGUF layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rocm_boost.bench.workloads import Job, require
from rocm_boost.bench.workloads.inputs import Inputs
from rocm_boost.calls.gguf.seeded import with_finite_scales
from rocm_boost.ops.gguf_formats import FORMATS

__all__ = ["linear"]

_HOST = "diffusers.quantizers.gguf.utils"
_SAMPLE = 2**14
"""Enough values to tell their spread."""


def linear(inputs: Inputs, *, m: int, n: int, k: int, quant_type: str) -> Job:
    """A layer that dequantises its weight at each call."""
    layer, x = random_layer(inputs, n, k, quant_type), inputs.normal(m, k)

    def expected() -> Tensor:
        weight = exact_values(layer.weight.as_tensor(), quant_type)
        output: Tensor = x.double() @ weight.T + layer.bias
        return output

    return Job(lambda: layer(x), expected)


def random_layer(inputs: Inputs, n: int, k: int, quant_type: str, *, bias: bool = True) -> Any:
    """A `GGUFLinear` whose weights keep values near 1."""
    host, block = require(_HOST, "GGUFLinear", "GGUFParameter"), FORMATS[quant_type]

    def blocks(rows: int, columns: int, largest_scale: float) -> Tensor:
        data = inputs.below(256, rows, columns // block.values * block.nbytes).to(torch.uint8)
        return with_finite_scales(data, quant_type, largest_scale)

    spread = float(exact_values(blocks(1, _SAMPLE, 1.0), quant_type).std())
    layer = host.GGUFLinear(k, n, bias, compute_dtype=inputs.dtype, device="meta")
    kind = require("gguf").GGMLQuantizationType[quant_type]
    layer.weight = host.GGUFParameter(blocks(n, k, k**-0.5 / spread), quant_type=kind)
    if bias:
        layer.bias = torch.nn.Parameter(inputs.normal(n, std=0.01), requires_grad=False)
    return layer


def exact_values(data: Tensor, quant_type: str) -> Tensor:
    """By the format's own package, which rounds nothing to 16 bits."""
    gguf = require("gguf", "dequantize")
    values = gguf.dequantize(data.cpu().numpy(), gguf.GGMLQuantizationType[quant_type])
    return torch.from_numpy(values).to(data.device, torch.float64)
