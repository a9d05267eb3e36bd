"""An ordinary Diffusers program: a VAE turns latents into a picture."""

import argparse

import torch
from diffusers import AutoencoderKL
from diffusers.image_processor import VaeImageProcessor

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="the VAE's folder")
parser.add_argument("latents", help="a tensor saved by torch")
parser.add_argument("picture", help="where to save the result")
options = parser.parse_args()

vae = AutoencoderKL.from_pretrained(options.model, low_cpu_mem_usage=False)
with torch.inference_mode():
    decoded = vae.decode(torch.load(options.latents, weights_only=True)).sample
VaeImageProcessor().postprocess(decoded)[0].save(options.picture)
