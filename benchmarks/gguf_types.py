"""Diffusers' dequantisation of one 12,288x3,072 weight in each GGUF type, stock against boosted.

    python benchmarks/gguf_types.py [--small] [--compiled] [--no-cast] [TYPE ...]

A time is all that a bfloat16 layer does before its product, Python included. The blocks are random,
and the store starts empty. The patches are as the ROCM_BOOST_* variables set them, so on another
vendor's GPU add ROCM_BOOST_ARCH=gfx1151, say. Exits with 1 if any bit differs, or if a target is
missed at full size on a GPU.
"""

from __future__ import annotations

import argparse
import functools
import os
import tempfile
from unittest import mock

import diffusers
import torch
from diffusers.quantizers.gguf import utils as host
from interleaved import DEVICE, hardware, measure

from rocm_boost import runtime, settings
from rocm_boost.bench.workloads.diffusers_gguf import random_layer
from rocm_boost.bench.workloads.inputs import Inputs
from rocm_boost.ops.gguf_formats import FORMATS

TARGETS = dict.fromkeys(FORMATS, 10) | {"Q8_0": 5, "BF16": 1}
"""BF16 is not quantised: the layer only widens it and narrows it again."""


def row(quant_type: str, variables: dict[str, str], options: argparse.Namespace) -> bool:
    shape = (24, 512) if options.small else (12288, 3072)
    layer = random_layer(Inputs(DEVICE, torch.bfloat16), *shape, quant_type, bias=False)
    ways = {
        "stock": functools.partial(runtime.using, runtime.STOPPED),
        "boosted": functools.partial(runtime.using, runtime.read_settings(variables)),
    }

    def job() -> torch.Tensor:
        if options.no_cast:
            return host.dequantize_gguf_tensor(layer.weight)
        return layer.forward_native(None)

    # The layer then returns its weight, ready for the product.
    with mock.patch("torch.nn.functional.linear", lambda inputs, weight, bias: weight):
        stock, boosted = measure(job, ways).values()
        compiled = {}
        if options.compiled:
            torch.compiler.reset()
            compiled = measure(torch.compile(job, fullgraph=True), ways)
    if stock.output is None or boosted.output is None:
        print(f"{quant_type:7} out of memory")
        return False
    is_same = torch.equal(stock.output.view(torch.uint8), boosted.output.view(torch.uint8))
    words = [f"{'the same' if is_same else 'OTHER'} bits", f"calls: {boosted.patches}"]
    is_met = True
    if DEVICE == "cuda":
        speed = stock.timing.ms / boosted.timing.ms
        is_met = speed >= TARGETS[quant_type] or options.small or options.no_cast
        words[:0] = [
            f"{stock.timing.ms * 1e3:4.0f} to {boosted.timing.ms * 1e3:3.0f} us",
            f"{speed:4.1f}x{'' if is_met else f', which MISSES {TARGETS[quant_type]}x'}",
            f"spread {boosted.timing.spread:3.0%}",
            f"peak {stock.peak_bytes >> 20} to {boosted.peak_bytes >> 20} MiB",
        ]
        words += [f"compiled {way} {x.timing.ms * 1e3:.0f} us" for way, x in compiled.items()]
    print(f"{quant_type:7}", ", ".join(words))
    return is_same and is_met


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*", metavar="TYPE", help="by default, all of Diffusers'")
    parser.add_argument("--small", action="store_true", help="a tiny weight, to check the script")
    parser.add_argument("--compiled", action="store_true", help="also time both under Inductor")
    parser.add_argument("--no-cast", action="store_true", help="the function alone; no targets")
    options = parser.parse_args()
    known = [name for name in FORMATS if name in {each.name for each in host.dequantize_functions}]
    if not set(options.types) <= set(known):
        parser.error(f"the types are {', '.join(known)}")
    variables = dict(settings.ours(os.environ))

    print(f"{hardware()}; Diffusers {diffusers.__version__}")
    print(" ".join(f"{name}={value}" for name, value in variables.items()) or "default settings")
    with tempfile.TemporaryDirectory() as home:
        variables["ROCM_BOOST_HOME"] = home
        passed = [row(quant_type, variables, options) for quant_type in options.types or known]
    return int(not all(passed))


if __name__ == "__main__":
    raise SystemExit(main())
