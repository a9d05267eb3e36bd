"""A repair's memory: in a 2048x2048 VAE decode, or with --training, forward and backward.

    python benchmarks/repair_memory.py [--training] [--small]

Exits with 1 if a repair did not run or is wrong, or if the decode takes 1 GiB beyond its inputs
and output.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
from collections.abc import Iterator

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from interleaved import DEVICE, hardware, measure
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rocm_boost import runtime
from rocm_boost.bench import stopwatch
from rocm_boost.bench.workloads import reference
from rocm_boost.bench.workloads.inputs import Inputs
from rocm_boost.hardware import devices
from rocm_boost.state import process

HEAD_DIM = 512
LIMIT_BYTES = 2**30
TOLERANCE = 1e-2
SMALL_TOKENS = 1100
TRAINING = (
    # The work, its repair, and its tokens, heads and head dim.
    ("VAE, 512x512", "wide-heads", 4096, 1, 512),
    ("VAE, 1024x1024", "wide-heads", 16384, 1, 512),
    ("Qwen3-VL vision tower", "vision-attention", 3520, 16, 72),
)
FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


@contextlib.contextmanager
def stock(backends: list[SDPBackend]) -> Iterator[None]:
    with runtime.using(runtime.STOPPED), sdpa_kernel(backends):
        yield


def only(repair: str) -> contextlib.AbstractContextManager[None]:
    variables = {"ROCM_BOOST_ENABLE": repair, "ROCM_BOOST_DISABLE": "trial"}
    return runtime.using(runtime.read_settings(variables))


@torch.no_grad()
def decode(tokens: int) -> bool:
    inputs = Inputs(DEVICE, torch.bfloat16)
    query, key, value = (inputs.normal(1, tokens, 1, HEAD_DIM) for _ in range(3))
    print(f"{tokens:,} tokens, one head of {HEAD_DIM}, bfloat16")
    ways = {
        "math kernel": lambda: stock([SDPBackend.MATH]),
        "repair": lambda: only("wide-heads"),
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
    return passed


def kept_for_backward(inputs: list[Tensor]) -> tuple[Tensor, int]:
    """The output, and the bytes that autograd holds for it beyond the inputs and the output."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()  # An output that held itself would never be freed.

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = dispatch_attention_fn(*inputs)
    for tensor in (*inputs, output):
        storages.pop(tensor.untyped_storage().data_ptr(), None)
    kept = sum(storage.nbytes() for storage in storages.values())
    storages.clear()  # The graph holds `note`, and so these.
    return output.detach(), kept


def forward_and_backward(inputs: list[Tensor]) -> None:
    output = dispatch_attention_fn(*inputs)
    torch.autograd.grad(output, inputs, torch.ones_like(output))


def train(work: str, repair: str, tokens: int, heads: int, head_dim: int) -> bool:
    """What is kept for the backward pass is counted on any device. A peak needs a GPU."""
    seeded = Inputs(DEVICE, torch.bfloat16)
    inputs = [seeded.normal(1, tokens, heads, head_dim).requires_grad_() for _ in range(3)]
    ways = {
        "fused kernel": stock(FUSED),
        "math kernel": stock([SDPBackend.MATH]),
        repair: only(repair),
    }
    print(f"{work}: {tokens:,} tokens, {heads} x {head_dim}, bfloat16")
    outputs, calls_before = {}, process.calls(repair)
    for name, way in ways.items():
        try:
            with way:
                outputs[name], kept = kept_for_backward(inputs)
                line = f"{kept / 2**20:7.1f} MiB kept for backward"
                if DEVICE == "cuda":
                    step = functools.partial(forward_and_backward, inputs)
                    step()  # The libraries take their workspaces.
                    line += f", {stopwatch.peak_mib(step, devices.get(0)):7.1f} MiB at the peak"
        except RuntimeError as error:  # No fused kernel for this head dim, or no memory.
            line = f"cannot run: {str(error).splitlines()[0]}"
        print(f"  {name:18}{line}", flush=True)
    if process.calls(repair) == calls_before or not outputs.keys() >= {repair, "math kernel"}:
        return False
    ours, expected = outputs[repair].float(), outputs["math kernel"].float()
    return bool((ours - expected).norm() < TOLERANCE * expected.norm())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--training", action="store_true", help="with gradients")
    parser.add_argument("--small", action="store_true", help="1,100 tokens, to check the script")
    options = parser.parse_args()
    print(hardware())
    if not options.training:
        return int(not decode(SMALL_TOKENS if options.small else 65536))
    passed = [
        train(work, repair, SMALL_TOKENS if options.small else tokens, heads, head_dim)
        for work, repair, tokens, heads, head_dim in TRAINING
    ]
    return int(not all(passed))


if __name__ == "__main__":
    raise SystemExit(main())
