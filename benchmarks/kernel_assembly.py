"""Compile our kernels for AMD GPUs and print counts of their code. No GPU is needed.

    python -m benchmarks.kernel_assembly [--only attention] [--arch gfx1151 ...] [--all-tiles]

The counts are not timings. Attention is listed beside the installed vLLM's encoder kernel. The
exit status is 1 if a tile breaks one of the requirements in docs/kernels.md.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import triton

from benchmarks.amd_compile import Figures, compile_for
from benchmarks.kernel_baseline import vllm_launch
from rocm_boost.hardware import architectures
from rocm_boost.ops import attention, gemm, tiles

RDNA = ("gfx1100", "gfx1150", "gfx1151", "gfx1200", "gfx1201")
INSTINCT = ("gfx942", "gfx950", "gfx1250")
TOKENS, HEADS = 3520, 16
GEMM_N, GEMM_K = 13824, 5120

_COLUMNS = "{:8} {:>4} {:18} {:>9} {:>6} {:>7} | {:>6} {:>6} {:>12} {:>8} {:>7}  {}"
_TITLES = (
    *("arch", "dim", "tile", "registers", "spills", "shared"),
    *("spills", "matrix", "vector loads", "per tile", "of vLLM", ""),
)


@dataclass(frozen=True)
class Row:
    arch: str
    dim: int
    label: str
    figures: Figures
    per_tile: float
    share: float | None = None
    """Of the instructions that vLLM's kernel takes."""
    problems: tuple[str, ...] = ()

    def __str__(self) -> str:
        f = self.figures
        return _COLUMNS.format(
            *(self.arch, self.dim, self.label, f.registers, f.spills, f.shared_bytes),
            *(f.loop_spills, f.loop_matrix, f"{f.loop_vector_loads} of {f.loop_loads}"),
            f"{self.per_tile:.1f}",
            "" if self.share is None else f"{self.share:.0%}",
            ", ".join(self.problems),
        ).rstrip()


def problems(arch: str, figures: Figures, *, first: bool, share: float = 0) -> tuple[str, ...]:
    """Every tile must fit the card. A first candidate must also have a clean inner loop."""
    broken = {
        "TOO MUCH SHARED MEMORY": figures.shared_bytes > architectures.shared_memory(arch),
        "NO MATRIX INSTRUCTIONS": not figures.loop_matrix,
        "NO VECTOR LOADS": first and not figures.loop_vector_loads,
        "SPILLS IN THE LOOP": first and figures.loop_spills,
        "NOT 20% UNDER vLLM": first and share > 0.8,
    }
    return tuple(problem for problem, found in broken.items() if found)


def attention_rows(
    arch: str,
    dim: int,
    *,
    dtype: torch.dtype = torch.bfloat16,
    causal: bool = False,
    candidates: slice = slice(1),
    compare: bool = True,
) -> Iterator[Row]:
    """vLLM's row, where the card is RDNA and `compare` is set, and then ours."""
    q, k, v, out = (torch.empty(TOKENS, HEADS, dim, dtype=dtype) for _ in range(4))
    span = torch.zeros(1, dtype=torch.int32)
    target = architectures.family(arch) or ""
    baseline = None
    if compare and arch in architectures.RDNA3_PLUS:
        kernel, args, options = vllm_launch(arch, q, k, v, out, span, span, TOKENS, causal)
        figures = compile_for(arch, kernel, *args, **options)
        block_m, block_n = options["BLOCK_M"], options["BLOCK_N"]
        baseline = figures.per_tile(block_m, block_n)
        yield Row(arch, dim, f"vLLM {block_m}x{block_n} w{figures.warps}", figures, baseline)

    shipped = tiles.attention_tiles(target, dim, causal=causal, fp16=dtype == torch.float16)
    band = attention.band(causal, (None, None))
    for tile in shipped[candidates]:
        launch = attention.plan(q, k, v, out, (span,) * 4, TOKENS, dim**-0.5, *band, tile, target)
        figures = compile_for(arch, launch.kernel, *launch.args, **launch.options)
        per_tile = figures.per_tile(tile.block_m, tile.block_n)
        share = per_tile / baseline if baseline else None
        first = tile == shipped[0] and dim <= 128 and arch in architectures.RDNA3_PLUS
        label = f"{tile.block_m}x{tile.block_n} w{tile.warps} s{tile.stages}"
        found = problems(arch, figures, first=first, share=share or 0)
        yield Row(arch, dim, label, figures, per_tile, share, found)


def gemm_rows(
    arch: str, *, dtype: torch.dtype = torch.bfloat16, candidates: slice = slice(1)
) -> Iterator[Row]:
    """Here `dim` is K, and `per_tile` counts instructions per 16x16x16 product."""
    shapes = ((TOKENS, GEMM_K), (GEMM_N, GEMM_K), (GEMM_N,), (TOKENS, GEMM_N))
    x, weight, bias, out = (torch.empty(shape, dtype=dtype) for shape in shapes)
    shipped = tiles.gemm_tiles(architectures.family(arch) or "")
    for tile in shipped[candidates]:
        launch = gemm.plan(x, weight, bias, out, tile)
        figures = compile_for(arch, launch.kernel, *launch.args, **launch.options)
        per_tile = figures.per_tile(tile.block_m, tile.block_n) * 16 / tile.block_k
        label = f"{tile.block_m}x{tile.block_n}x{tile.block_k} w{tile.warps} s{tile.stages}"
        found = problems(arch, figures, first=tile == shipped[0])
        yield Row(arch, GEMM_K, label, figures, per_tile, problems=found)


def _table(title: str, groups: list[Iterator[Row]]) -> bool:
    print(f"\n{title}. Right of the bar: the inner loop.")
    print(_COLUMNS.format(*_TITLES).rstrip())
    clean = True
    for group in groups:
        for row in group:
            print(row, flush=True)
            clean &= not row.problems
    return clean


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=("attention", "gemm"))
    parser.add_argument("--arch", nargs="+", choices=architectures.FAMILIES, metavar="GFX")
    parser.add_argument("--dim", nargs="+", type=int, default=(64, 72, 80, 96, 128))
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--causal", action="store_true")
    parser.add_argument("--all-tiles", action="store_true", help="not only the first candidates")
    args = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("unset TRITON_INTERPRET: interpreted kernels cannot be compiled")
    try:
        vllm = importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        vllm = None
    print(f"Triton {triton.__version__}, vLLM {vllm or 'not installed'}, {args.dtype}")
    print("Counts of compiled code, not timings.")

    common = {
        "dtype": getattr(torch, args.dtype),
        "candidates": slice(None if args.all_tiles else 1),
    }
    clean = True
    if args.only != "gemm":
        groups = [
            attention_rows(arch, dim, causal=args.causal, compare=bool(vllm), **common)
            for arch in args.arch or RDNA
            for dim in args.dim
        ]
        clean &= _table("Attention, with instructions per 16x16 scores", groups)
    if args.only != "attention":
        groups = [gemm_rows(arch, **common) for arch in args.arch or RDNA + INSTINCT]
        clean &= _table("GEMM, with instructions per 16x16x16 product", groups)
    return int(not clean)


if __name__ == "__main__":
    sys.exit(main())
