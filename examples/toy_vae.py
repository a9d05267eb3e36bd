"""A VAE that needs no download: Diffusers' own class, fitted to decode one picture.

Its attention is that of Stable Diffusion's and FLUX's VAEs, with one head of 512. Its weights are
random, but for the attention's, which are scaled up, and the last layer's, which are fitted.
"""

from __future__ import annotations

import torch
from diffusers import AutoencoderKL
from diffusers.image_processor import VaeImageProcessor
from PIL import Image
from torch import Tensor

CHANNELS = 512


@torch.no_grad()
def fitted_to(picture: Image.Image) -> tuple[AutoencoderKL, Tensor]:
    """The VAE, and the latents that it decodes to this picture. They are the picture's pixels."""
    torch.manual_seed(0)
    vae = AutoencoderKL(block_out_channels=(CHANNELS,), layers_per_block=0, latent_channels=3)
    # Untrained attention is a near-uniform average, and a wrong repair would leave no mark.
    # So pixels attend to those like them, and the result outweighs the path around the block.
    attention = vae.decoder.mid_block.attentions[0]
    attention.to_q.weight.mul_(4)
    attention.to_k.load_state_dict(attention.to_q.state_dict())
    attention.to_out[0].weight.mul_(10)
    pixels = VaeImageProcessor().preprocess(picture)
    _fit_last_layer(vae.eval(), pixels)
    return vae, pixels


def _fit_last_layer(vae: AutoencoderKL, pixels: Tensor) -> None:
    """By least squares, with a ridge so that the layer does not amplify rounding."""
    last, seen = vae.decoder.conv_out, []
    with last.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
        vae.decode(pixels)
    features, wanted = (tensor[0].flatten(1).double() for tensor in (*seen, pixels))
    ridge = torch.eye(CHANNELS, dtype=torch.float64)
    weights = torch.linalg.solve(features @ features.T + ridge, features @ wanted.T)
    last.weight.zero_()[:, :, 1, 1] = weights.T
    last.bias.zero_()
