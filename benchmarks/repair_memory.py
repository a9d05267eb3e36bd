"""The wide-heads repair beside torch's math kernel, on the attention of a 2048x2048 VAE decode.

    python benchmarks/repair_memory.py [--small]

Exits with 1 if the repair did not run, is wrong, or takes 1 GiB beyond its inputs and output.
"""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from interleaved import DEVICE, hardware, measure
from torch.nn.attention import SDPBackend, sdpa_kernel

from rocm_boost import runtime
from rocm_boost.bench.workloads import reference
from rocm_boost.bench.workloads.inputs import Inputs

HEAD_DIM = 512
LIMIT_BYTES = 2**30
TOLERANCE = 1e-2
REPAIR_ONLY = {"ROCM_BOOST_ENABLE": "wide-heads", "ROCM_BOOST_DISABLE": "trial"}


@contextlib.contextmanager
def math_kernel() -> Iterator[None]:
    with runtime.using(runtime.STOPPED), sdpa_kernel(SDPBackend.MATH):
        yield


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="1,100 tokens, to check the script")
    options = parser.parse_args()
    tokens = 1100 if options.small else 65536

    inputs = Inputs(DEVICE, torch.bfloat16)
    query, key, value = (inputs.normal(1, tokens, 1, HEAD_DIM) for _ in range(3))
    print(hardware())
    print(f"{tokens:,} tokens, one head of {HEAD_DIM}, bfloat16")
    ways = {
        "math kernel": math_kernel,
        "repair": lambda: runtime.using(runtime.read_settings(REPAIR_ONLY)),
    }
    results = measure(lambda: dispatch_attention_fn(query, key, value), ways)
    expected = reference.batch_attention(query, key, value).cpu()

    passed = False
    for name, result in results.items():
        if result.output is None:
            print(f"{name:12} out of memory")
            continue
        error = float((result.output - expected).norm() / expected.norm())
        extra = result.peak_bytes - result.output.nbytes
        cost = f"{result.time}, {extra / 2**30:.2f} GiB extra, " if DEVICE == "cuda" else ""
        print(f"{name:12} {cost}error {error:.1e} against float64, calls: {result.patches}")
        if name == "repair":
            passed = "wide-heads" in result.calls and error < TOLERANCE and extra < LIMIT_BYTES
    return int(not passed)


if __name__ == "__main__":
    raise SystemExit(main())
