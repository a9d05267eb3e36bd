"""What the workloads of 3-D convolutions share."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from rocm_boost.bench.workloads.inputs import Inputs


def with_weights(inputs: Inputs, layer: Any) -> Any:
    """Give a layer that was built on the meta device weights that keep values near 1."""
    layer = inputs.with_weights(layer)
    layer.weight.copy_(inputs.normal(*layer.weight.shape, std=layer.weight[0].numel() ** -0.5))
    return layer


def reference(x: Tensor, layer: Any) -> Tensor:
    """The layer on `x` without padding, in float64, as one product for each tap."""
    total = layer.bias.double().view(-1, 1, 1, 1)
    for tap in itertools.product(*map(range, layer.kernel_size)):
        axes = zip(tap, x.shape[2:], layer.kernel_size, layer.stride, strict=True)
        frames, rows, columns = (slice(at, n - k + at + 1, step) for at, n, k, step in axes)
        weight, inputs = layer.weight[(..., *tap)], x[:, :, frames, rows, columns]
        total = total + torch.einsum("kc,ncdhw->nkdhw", weight.double(), inputs.double())
    return total  # type: ignore[no-any-return]
