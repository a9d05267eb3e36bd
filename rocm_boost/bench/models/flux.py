"""Diffusers' FLUX transformer, at full width and with a few of its blocks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from diffusers import FluxTransformer2DModel
from torch import Tensor

from rocm_boost.bench import workbench
from rocm_boost.bench.models import job
from rocm_boost.bench.workloads.diffusers_gguf import random_layer
from rocm_boost.bench.workloads.inputs import Inputs
from rocm_boost.hardware.devices import Device
from rocm_boost.ops.gguf_formats import FORMATS

HEADS, TEXT_TOKENS = 24, 512
PIXELS_A_TOKEN = 16
_SHARPNESS = 3.0
"""Scales the queries. Flat attention is a plain average, in which wrong scores would not show."""


def step(
    device: Device, *, blocks: Sequence[int], pixels: int, weights: str, heads: int = HEADS
) -> list[job.Job]:
    inputs = Inputs(workbench.torch_name(device), torch.bfloat16)
    model = transformer(inputs, blocks, heads)
    if weights != "bf16":
        quantise(model, inputs, weights)
    side = pixels // PIXELS_A_TOKEN
    given = arguments(inputs, side)
    return [job.of_call(lambda: model(**given).sample.reshape(side, -1), device)]


def transformer(inputs: Inputs, blocks: Sequence[int], heads: int = HEADS) -> Any:
    """With so many double-stream and single-stream blocks."""
    double, single = blocks
    with torch.device("meta"):
        model = FluxTransformer2DModel(
            num_layers=double, num_single_layers=single, num_attention_heads=heads
        )
    model = inputs.with_weights(model)
    for name, parameter in model.named_parameters():
        if name.endswith("norm_q.weight"):
            parameter.mul_(_SHARPNESS)
    return model


def quantise(model: Any, inputs: Inputs, quant_type: str, prefix: str = "") -> None:
    """Replace the linear layers whose names start with `prefix`, if they hold whole blocks."""
    for name, layer in list(model.named_modules()):
        is_chosen = isinstance(layer, torch.nn.Linear) and name.startswith(prefix)
        if is_chosen and layer.in_features % FORMATS[quant_type].values == 0:
            replacement = random_layer(inputs, layer.out_features, layer.in_features, quant_type)
            model.set_submodule(name, replacement)


def arguments(inputs: Inputs, side: int, text: int = TEXT_TOKENS) -> dict[str, Tensor]:
    """For a square picture of `side` tokens each way."""
    place = torch.arange(side * side, device=inputs.device)
    return {
        "hidden_states": inputs.normal(1, side * side, 64),
        "encoder_hidden_states": inputs.normal(1, text, 4096),
        "pooled_projections": inputs.normal(1, 768),
        "timestep": torch.tensor([0.5], device=inputs.device),
        "img_ids": torch.stack([0 * place, place // side, place % side], 1).to(inputs.dtype),
        "txt_ids": torch.zeros(text, 3, device=inputs.device, dtype=inputs.dtype),
    }
