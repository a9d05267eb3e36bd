"""Whole decodes by Diffusers' Wan and Qwen-Image VAEs at full width, stock against boosted.

    python benchmarks/vae_decode.py [--small] [ROW ...]

The weights are random. Each row has a process of its own, with an empty store and an empty Triton
cache, and its first decode runs under the start-up hook alone. On another vendor's GPU add
ROCM_BOOST_ARCH=gfx1151, say. Exits with 1 if the outputs disagree.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import filelock


class Row(NamedTuple):
    model: str
    dtype: str
    stock: str
    """`library` is cuDNN or MIOpen. `im2col` turns that off, and `im2col-3d` for Conv3d alone."""
    has_triton: bool = True
    gib: float | None = None
    """A limit on the process's GPU memory."""


ROWS = {
    "wan": Row("wan", "bfloat16", "im2col"),
    "wan-fp32": Row("wan", "float32", "im2col"),
    "wan-library": Row("wan", "bfloat16", "library"),
    "wan-no-triton": Row("wan", "bfloat16", "im2col-3d", has_triton=False),
    "wan-8-gib": Row("wan", "bfloat16", "im2col", gib=8),
    "qwen-image": Row("qwen-image", "bfloat16", "library"),
}
SIZES = {"wan": (9, 480, 832), "qwen-image": (1, 1024, 1024)}
"""Frames, height and width."""
TOLERANCE = {"bfloat16": 5e-2, "float32": 5e-3}
"""Relative, over the whole output, after some thirty convolutions."""


def build_decode(row: Row, *, small: bool) -> Callable[[], Any]:
    import diffusers
    import torch
    from interleaved import DEVICE

    from rocm_boost.bench.models import wan

    kind = diffusers.AutoencoderKLWan if row.model == "wan" else diffusers.AutoencoderKLQwenImage
    size = (SIZES[row.model][0], 32, 32) if small else SIZES[row.model]
    return wan.decoder(kind, DEVICE, getattr(torch, row.dtype), size, 8 if small else wan.CHANNELS)


def im2col_for_conv3d() -> object:
    """The library keeps conv2d, as MIOpen's is fast where its conv3d is not. Keep the result."""
    import torch

    def convolution(x: torch.Tensor, weight: torch.Tensor, *others: Any) -> torch.Tensor:
        return torch._convolution(x, weight, *others, False, False, weight.ndim != 5, True)

    library = torch.library.Library("aten", "IMPL")
    library.impl("convolution", convolution, "CUDA")
    return library


def run_row(name: str, lock: str, *, small: bool) -> bool:
    row = ROWS[name]
    if not row.has_triton:
        sys.modules["triton"] = None  # type: ignore[assignment]
    import torch
    from interleaved import DEVICE, hardware, measure

    from rocm_boost import runtime
    from rocm_boost.tuning import timer

    torch.set_grad_enabled(False)
    torch.backends.cudnn.enabled = row.stock != "im2col"
    _kept = im2col_for_conv3d() if row.stock == "im2col-3d" else None
    decode = build_decode(row, small=small)
    if row.gib and DEVICE == "cuda":
        torch.cuda.set_per_process_memory_fraction(row.gib * 2**30 / torch.cuda.mem_get_info()[1])
    with filelock.FileLock(lock):  # The processes load side by side, and measure in turns.
        start = timer.clock()
        decode().cpu()
        first = timer.clock() - start
        ways = {
            "stock": lambda: runtime.using(runtime.STOPPED),
            "boosted": lambda: runtime.using(runtime.read_settings()),
        }
        results = measure(decode, ways)
        print(f"\n{name}: {row.dtype}, stock is {row.stock}; {hardware()}")
        return report(results["stock"], results["boosted"], first) < TOLERANCE[row.dtype]


def report(stock: Any, boosted: Any, first_seconds: float) -> float:
    """Returns the relative difference of the outputs."""
    for name, result in (("stock", stock), ("boosted", boosted)):
        peak = f"peak {result.peak_bytes / 2**30:.2f} GiB beyond the weights"
        words = f"{result.time}, {peak}, calls: {result.patches}"
        print(f"  {name:8} {'out of memory' if result.output is None else words}")
    print(f"  first boosted decode, with its trials: {first_seconds:.1f} s")
    if stock.output is None or boosted.output is None:
        return 0 if boosted.output is not None and boosted.output.isfinite().all() else 1
    expected = stock.output.float()
    difference = float((boosted.output - expected).norm() / expected.norm())
    print(
        f"  {stock.timing.ms / boosted.timing.ms:.2f}x the stock speed,"
        f" in {boosted.peak_bytes / max(stock.peak_bytes, 1):.0%} of its memory;"
        f" relative difference {difference:.1e}",
        flush=True,
    )
    return difference


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--small", action="store_true", help="a tiny model, to check the script")
    parser.add_argument("--lock", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"no row is named {unknown[0]}; choose from {', '.join(ROWS)}")
    if options.lock:
        return int(not run_row(options.rows[0], options.lock, small=options.small))
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, f"--lock={folder}/lock", *["--small"] * options.small]
        children = [
            subprocess.Popen(
                [*command, name],
                env={
                    **os.environ,
                    "ROCM_BOOST_HOME": f"{folder}/{name}",
                    "TRITON_CACHE_DIR": f"{folder}/{name}/triton",
                },
            )
            for name in options.rows or ROWS
        ]
        return int(any([child.wait() for child in children]))  # noqa: C419 - Wait for them all.


if __name__ == "__main__":
    raise SystemExit(main())
