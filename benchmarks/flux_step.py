"""Diffusers' FLUX transformer at full width and 1024x1024, in bfloat16 and in Q4_K.

    python benchmarks/flux_step.py [--small] [--blocks DOUBLE SINGLE]

The weights are random, and the store starts empty. The patches are as the ROCM_BOOST_* variables
set them, so on another vendor's GPU add ROCM_BOOST_ARCH=gfx1151, say. Exits with 1 if outputs
disagree, or if a target is missed at full size on a GPU.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import diffusers
import torch
from interleaved import DEVICE, Measurement, hardware, measure
from torch import Tensor

from rocm_boost import runtime, settings
from rocm_boost.bench.models import flux
from rocm_boost.bench.workloads.inputs import Inputs
from rocm_boost.patches import PATCHES
from rocm_boost.state import process

FULL: dict[str, Any] = {"side": 64, "text": 512, "heads": 24, "quantised": ""}
"""A token covers 16x16 pixels."""
SMALL: dict[str, Any] = {
    "side": 2,
    "text": 4,
    "heads": 2,
    "quantised": "single_transformer_blocks.0.attn.to_q",
}
"""One layer is enough for Triton's interpreter."""
TARGETS = (
    ("Q4_K, boosted", "Q4_K, stock", 2.5),
    ("Q4_K, boosted", "bf16, stock", 1.0),
    ("bf16, rope alone", "bf16, stock", 1.08),
)
TOLERANCE = 3e-2
"""Relative, over the whole output: bfloat16's rounding, after several blocks."""


def build_model(blocks: list[int], heads: int, quantised: str | None) -> Any:
    """Linear layers whose names start with `quantised` are in Q4_K, if they hold whole blocks."""
    inputs = Inputs(DEVICE, torch.bfloat16)
    model = flux.transformer(inputs, blocks, heads)
    if quantised is not None:
        flux.quantise(model, inputs, "Q4_K", quantised)
    return model


def compare(
    models: Mapping[str, Any], arguments: Mapping[str, Tensor], variables: dict[str, str]
) -> dict[str, Measurement]:
    def alone(name: str) -> dict[str, str]:
        others = ",".join(patch.name for patch in PATCHES if patch.name != name)
        return variables | {"ROCM_BOOST_DISABLE": others}

    current = []

    @contextlib.contextmanager
    def way(weights: str, chosen: Mapping[str, str] | None) -> Iterator[None]:
        current[:] = [models[weights]]
        with runtime.using(runtime.STOPPED if chosen is None else runtime.read_settings(chosen)):
            yield

    ways = {
        "bf16, stock": functools.partial(way, "bf16", None),
        "Q4_K, stock": functools.partial(way, "Q4_K", None),
        "Q4_K, boosted": functools.partial(way, "Q4_K", variables),
        "Q4_K, gguf alone": functools.partial(way, "Q4_K", alone("gguf")),
        "bf16, rope alone": functools.partial(way, "bf16", alone("rope")),
    }
    return measure(lambda: current[0](**arguments).sample, ways)


def agrees(name: str, results: Mapping[str, Measurement]) -> bool:
    """With the stock output for the same weights. One patch alone must give the same bits."""
    result, expected = results[name], results[f"{name.partition(',')[0]}, stock"].output
    if result.output is None or expected is None:
        print(f"  {name:17} out of memory")
        return False
    relative = float((result.output.float() - expected).norm() / expected.float().norm())
    cost = f"{result.time}, peak {result.peak_bytes / 2**30:.2f} GiB, " if DEVICE == "cuda" else ""
    difference = "" if name.endswith("stock") else f"difference {relative:.1e}, "
    print(f"  {name:17} {cost}{difference}calls: {result.patches}")
    return relative == 0 if name.endswith("alone") else relative < TOLERANCE


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="a tiny model, to check the script")
    parser.add_argument("--blocks", type=int, nargs=2, default=[2, 4])
    options = parser.parse_args()
    shape, variables = SMALL if options.small else FULL, dict(settings.ours(os.environ))

    print(f"{hardware()}; Diffusers {diffusers.__version__}")
    print(" ".join(f"{name}={value}" for name, value in variables.items()) or "default settings")
    print(
        f"{options.blocks[0]} + {options.blocks[1]} blocks, {shape['heads']} heads of 128,"
        f" {shape['side'] ** 2:,} image and {shape['text']} text tokens"
    )
    diffusers.logging.set_verbosity_error()  # It warns at every cast of a model.
    build = functools.partial(build_model, options.blocks, shape["heads"])
    models = {"bf16": build(None), "Q4_K": build(shape["quantised"])}
    with tempfile.TemporaryDirectory() as home:
        arguments = flux.arguments(Inputs(DEVICE, torch.bfloat16), shape["side"], shape["text"])
        results = compare(models, arguments, variables | {"ROCM_BOOST_HOME": home})
    passed = [agrees(name, results) for name in results]
    if DEVICE == "cuda" and all(passed):
        print(f"Trials took {process.trial_seconds:.1f} s, compilation included")
        for ours, theirs, target in TARGETS:
            speed = results[theirs].timing.ms / results[ours].timing.ms
            passed.append(speed >= target or options.small)
            verdict = "met" if speed >= target else "MISSED"
            print(f"{ours} against {theirs}: {speed:.3f}x; the target of {target}x is {verdict}")
    return int(not all(passed))


if __name__ == "__main__":
    raise SystemExit(main())
