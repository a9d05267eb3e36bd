"""Diffusers' Wan VAE, at full width."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from rocm_boost.bench import workbench
from rocm_boost.bench.models import job
from rocm_boost.hardware.devices import Device

CHANNELS = 96
_LATENT_CHANNELS, _FRAMES_A_LATENT, _PIXELS_A_LATENT = 16, 4, 8


def decode(
    device: Device, *, frames: int, height: int, width: int, channels: int = CHANNELS
) -> list[job.Job]:
    place, size = workbench.torch_name(device), (frames, height, width)
    call = decoder(AutoencoderKLWan, place, torch.bfloat16, size, channels)
    return [job.of_call(lambda: call()[0].transpose(0, 1), device)]  # Frame by frame.


def decoder(
    kind: Any, device: str, dtype: torch.dtype, size: tuple[int, int, int], channels: int = CHANNELS
) -> Callable[[], Tensor]:
    """`kind` is Wan's class or one that is built like it. `size` is frames, height and width."""
    frames, height, width = size
    latent_frames = 1 + (frames - 1) // _FRAMES_A_LATENT
    shape = (_LATENT_CHANNELS, latent_frames, height // _PIXELS_A_LATENT, width // _PIXELS_A_LATENT)
    torch.manual_seed(0)
    with torch.device(device):
        model = kind(base_dim=channels).eval()
        latents = torch.randn(1, *shape).to(dtype)
    torch.nn.Module.to(model, dtype)  # The model's own `to` warns.
    return lambda: model.decode(latents).sample
