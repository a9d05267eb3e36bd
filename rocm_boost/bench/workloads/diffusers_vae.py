"""Workloads that call the layers of Diffusers' autoencoders."""

from __future__ import annotations

import torch

from rocm_boost.bench.workloads import Job, convolutions, require
from rocm_boost.bench.workloads.inputs import Inputs

__all__ = ["causal_conv"]


def causal_conv(inputs: Inputs, *, channels: int, frames: int, height: int, width: int) -> Job:
    """A decoder's second chunk, which has one cached frame and one of padding in front."""
    host = require("diffusers.models.autoencoders.autoencoder_kl_wan", "WanCausalConv3d")
    with torch.device("meta"):
        layer = host.WanCausalConv3d(channels, channels, 3, padding=1)
    layer = convolutions.with_weights(inputs, layer)
    x, cached = (inputs.normal(1, channels, count, height, width) for count in (frames, 1))

    def reference() -> torch.Tensor:
        padded = torch.nn.functional.pad(torch.cat([cached, x], 2), (1, 1, 1, 1, 1, 0))
        return convolutions.reference(padded, layer)

    return Job(lambda: layer(x, cached), reference)
