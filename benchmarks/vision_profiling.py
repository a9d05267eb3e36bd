"""The attention of Qwen3-VL's vision tower as vLLM profiles it: one image of 65,536 patches.

    python benchmarks/vision_profiling.py [--small]

It runs as on a gfx1151. Exits with 1 if our kernel did not serve it, or differs from stock.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import tempfile
from collections.abc import Iterator

import torch
from interleaved import DEVICE, hardware, measure
from vllm.v1.attention.ops.vit_attn_wrappers import torch_sdpa_wrapper

from rocm_boost import runtime
from rocm_boost.bench.workloads.inputs import Inputs
from rocm_boost.tuning import conditions

HEADS, HEAD_DIM = 16, 72
TOLERANCE = 1e-2
DISABLED = {"stock": "all", "written out": "attention-kernel", "by default": ""}


@contextlib.contextmanager
def profiling(home: str, disabled: str) -> Iterator[None]:
    variables = {"ARCH": "gfx1151", "HOME": home, "DISABLE": disabled}
    chosen = runtime.read_settings({f"ROCM_BOOST_{k}": v for k, v in variables.items()})
    with runtime.using(chosen), conditions.paused("vLLM is profiling memory"):
        yield


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="1,100 patches, to check the script")
    options = parser.parse_args()
    patches = 1100 if options.small else 65536

    inputs = Inputs(DEVICE, torch.bfloat16)
    tensors = [inputs.normal(1, patches, HEADS, HEAD_DIM) for _ in range(3)]
    layer = functools.partial(torch_sdpa_wrapper, *tensors, None, torch.tensor([0, patches]))
    print(hardware())
    print(f"{patches:,} patches, {HEADS} heads of {HEAD_DIM}, bfloat16")
    with tempfile.TemporaryDirectory() as home:
        ways = {name: functools.partial(profiling, home, off) for name, off in DISABLED.items()}
        results = measure(layer, ways)

    stock, worst = results["stock"].output.double(), 0.0
    for name, result in results.items():
        error = float((result.output - stock).norm() / stock.norm())
        worst = max(worst, error)
        cost = (
            f"{result.time}, peak {result.peak_bytes / 2**30:.2f} GiB, " if DEVICE == "cuda" else ""
        )
        print(f"{name:12} {cost}{error:.1e} from stock, calls: {result.patches}")
    is_served = DEVICE == "cpu" or "attention-kernel" in results["by default"].calls
    return int(not is_served or worst > TOLERANCE)


if __name__ == "__main__":
    raise SystemExit(main())
