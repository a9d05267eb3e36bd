"""Diffusers' Qwen-Image-2.1 transformer at full width and 1536x1536, stock against boosted.

    python benchmarks/qwen_image.py [--small] [--blocks N]

The weights are random. The patches are as the ROCM_BOOST_* variables set them, so on another
vendor's GPU add ROCM_BOOST_ARCH=gfx1151, say. Exits with 1 if the outputs disagree.
"""

from __future__ import annotations

import argparse
import functools
import os
from collections.abc import Callable

import diffusers
import torch
from diffusers.models.transformers import transformer_qwenimage21 as qwen
from interleaved import DEVICE, Measurement, hardware, measure
from torch import Tensor

from rocm_boost import runtime, settings
from rocm_boost.bench.workloads.inputs import Inputs

FULL = {"side": 96, "text": 256, "heads": 32}
"""A token covers 16x16 pixels."""
SMALL = {"side": 24, "text": 16, "heads": 2}
SMALL_LIMITS = "chunking.min_tokens=0,chunking.heads=0,kv-layout.min_tokens=0"
TOLERANCE = 3e-2
"""Relative, over the whole output: bfloat16's rounding, after several blocks."""


def build_step(blocks: int, side: int, text: int, heads: int) -> Callable[[str], Tensor]:
    """One denoising step, as the pipeline calls it, given the mode of the prefix cache."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = qwen.QwenImage21Transformer2DModel(num_layers=blocks, num_attention_heads=heads)
    model = model.bfloat16().eval()
    inputs = Inputs(DEVICE, torch.bfloat16)
    slots = torch.arange(text + side * side // 4, device=DEVICE)
    arguments = {
        "hidden_states": inputs.normal(1, side * side, model.config.in_channels),
        "encoder_hidden_states": inputs.normal(1, text, model.config.context_in_dim),
        "timestep": torch.tensor([0.5], device=DEVICE),
        "img_shapes": [[(1, side, side)]],
        "img_mask": (slots >= text)[None],
        "kv_cache": qwen.QwenImage21KVCache(blocks),
    }
    return lambda mode: model(**arguments, kv_cache_mode=mode).sample


def report(title: str, results: dict[str, Measurement]) -> bool:
    print(f"\n{title}")
    for name, result in results.items():
        if result.output is None:
            print(f"  {name:8} out of memory")
            continue
        peak = f"peak {result.peak_bytes / 2**30:.3f} GiB beyond the weights"
        cost = f"{result.time}, {peak}, " if DEVICE == "cuda" else ""
        print(f"  {name:8} {cost}calls: {result.patches}")
    stock, boosted = results["stock"], results["boosted"]
    if stock.output is None or boosted.output is None:
        return boosted.output is not None
    expected = stock.output.float()
    difference = boosted.output.float() - expected
    relative = float(difference.norm() / expected.norm())
    if DEVICE == "cuda":
        print(f"  speed: {stock.timing.ms / boosted.timing.ms:.2f}x stock")
    print(
        f"  largest difference {difference.abs().max():.3g}"
        f" in outputs up to {expected.abs().max():.3g}; relative {relative:.1e}"
    )
    return relative < TOLERANCE


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="a tiny model, to check the script")
    parser.add_argument("--blocks", type=int, default=4)
    options = parser.parse_args()
    shape, variables = SMALL if options.small else FULL, dict(settings.ours(os.environ))
    if options.small:
        variables["ROCM_BOOST_SET"] = f"{SMALL_LIMITS},{variables.get('ROCM_BOOST_SET', '')}"

    print(f"{hardware()}; Diffusers {diffusers.__version__}")
    print(" ".join(f"{name}={value}" for name, value in variables.items()) or "default settings")
    print(
        f"{options.blocks} blocks, {shape['heads']} heads of 128, {shape['side'] ** 2:,} image and"
        f" {shape['text']} text tokens, bfloat16"
    )
    step = build_step(options.blocks, **shape)
    ways = {
        "stock": lambda: runtime.using(runtime.STOPPED),
        "boosted": lambda: runtime.using(runtime.read_settings(variables)),
    }
    agreed = [
        report(title, measure(functools.partial(step, mode), ways))
        for title, mode in (("First step", "extract"), ("Step with the prefix cached", "cached"))
    ]
    return int(not all(agreed))


if __name__ == "__main__":
    raise SystemExit(main())
