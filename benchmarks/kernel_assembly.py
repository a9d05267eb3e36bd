"""Compile our kernels for AMD GPUs and print counts of their code. No GPU is needed.

    python -m benchmarks.kernel_assembly [--only attention] [--arch gfx1151 ...] [--all-tiles]

The counts are not timings. Attention is listed beside the installed vLLM's encoder kernel. The
exit status is 1 if a tile breaks one of the requirements in docs/kernels.md.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import itertools
import sys
from collections.abc import Iterator

import torch
import triton

from benchmarks.amd_compile import amd_target, compile_for, compile_launch, each_matrix_loop
from benchmarks.assembly_table import Row, print_table, problems
from benchmarks.kernel_baseline import vllm_launch
from benchmarks.paged_launches import LAYOUTS, paged_launches
from rocm_boost.hardware import architectures
from rocm_boost.ops import attention, attention_steps, gemm, paged_steps, tiles

RDNA = ("gfx1100", "gfx1150", "gfx1151", "gfx1200", "gfx1201")
INSTINCT = ("gfx942", "gfx950", "gfx1250")
TOKENS, HEADS = 3520, 16
DIMS, PAGED_DIMS = (64, 72, 80, 96, 128), (64, 96, 128, 256, 512)
GEMM_N, GEMM_K = 13824, 5120
MASKS = [
    f"{entries}-{over}"
    for entries in ("boolean", "additive")
    for over in ("keys", "scores", "unaligned")
]


def empty_mask(name: str, dtype: torch.dtype) -> torch.Tensor:
    entries, over = name.split("-")
    shape = (1 if over == "keys" else TOKENS, TOKENS + (over == "unaligned"))
    return torch.empty(shape, dtype=dtype if entries == "additive" else torch.bool)[:, :TOKENS]


def attention_rows(
    arch: str,
    dim: int,
    *,
    dtype: torch.dtype = torch.bfloat16,
    causal: bool = False,
    mask: str | None = None,
    candidates: slice = slice(1),
    compare: bool = True,
) -> Iterator[Row]:
    """vLLM's row, where the card is RDNA and `compare` is set, and then ours.

    `mask` is one of MASKS, which vLLM's kernel does not take.
    """
    q, k, v, out = (torch.empty(TOKENS, HEADS, dim, dtype=dtype) for _ in range(4))
    span = torch.zeros(1, dtype=torch.int32)
    target = architectures.family(arch) or ""
    baseline = None
    if compare and not mask and arch in architectures.RDNA3_PLUS:
        kernel, args, options = vllm_launch(arch, q, k, v, out, span, span, TOKENS, causal)
        figures = compile_for(arch, kernel, *args, **options)
        block_m, block_n = options["BLOCK_M"], options["BLOCK_N"]
        baseline = figures.per_tile(block_m, block_n)
        yield Row(arch, dim, f"vLLM {block_m}x{block_n} w{figures.warps}", figures, baseline)

    entries = empty_mask(mask, dtype) if mask else None
    row_mask = entries is not None and (causal or len(entries) > 1)
    shipped = tiles.attention_tiles(
        target, dim, causal=causal, fp16=dtype == torch.float16, row_mask=row_mask, arch=arch
    )
    spans = None if mask else (span,) * 4
    if mask:
        q, k, v, out = (x.transpose(0, 1)[None] for x in (q, k, v, out))
    settings = (spans, TOKENS, dim**-0.5, *attention.band(causal, (None, None)))
    # RDNA 3 holds the queries twice, and wider ones leave its registers no room for the sums.
    is_clean = arch in architectures.RDNA3_PLUS and (dim <= 128 or target.startswith("RDNA 4"))
    for tile in shipped[candidates]:
        launch = attention.plan(q, k, v, out, *settings, tile, target, entries)
        compiled = compile_launch(amd_target(arch), launch.kernel, launch.args, launch.options)
        # In bfloat16, a loop for large scores comes before the usual one.
        *others, figures = each_matrix_loop(compiled, outside=attention_steps.add_edges)
        per_tile = figures.per_tile(tile.block_m, tile.block_n)
        share = per_tile / baseline if baseline else None
        label = f"{tile.block_m}x{tile.block_n} w{tile.warps} s{tile.stages}"
        label += f" e{tile.waves_per_eu}" if tile.waves_per_eu else ""
        is_first = tile == shipped[0] and dim <= 128
        found = problems(arch, figures, clean=is_clean, share=(share or 0) * is_first)
        if is_clean and any(loop.loop_spills for loop in others):
            found += ("SPILLS WITH LARGE SCORES",)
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
        found = problems(arch, figures, clean=tile == shipped[0])
        yield Row(arch, GEMM_K, label, figures, per_tile, problems=found)


def paged_rows(
    arch: str,
    dim: int,
    layout: str,
    *,
    decode: bool,
    dtype: torch.dtype = torch.bfloat16,
    candidates: slice = slice(1),
) -> Iterator[Row]:
    """A row for each main loop: over the cache, and for prefill also over any new tokens."""
    shipped = tiles.decode_tiles if decode else tiles.prefill_tiles
    sources = ("cache", "new") if layout == "packed" and not decode else ("cache",)
    for tile in shipped(architectures.family(arch) or "", dim)[candidates]:
        queries = 1 if decode else TOKENS
        launch, *_ = paged_launches(arch, dim, layout, queries=queries, tile=tile, dtype=dtype)
        compiled = compile_launch(amd_target(arch), launch.kernel, launch.args, launch.options)
        loops = each_matrix_loop(compiled, outside=paged_steps.add_edges)
        if len(loops) != len(sources):
            raise RuntimeError(f"{tile} has {len(loops)} main loops on {arch}, not {len(sources)}")
        block_m = launch.args[-1].block_m
        for source, figures in zip(sources, loops, strict=True):
            label = f"{block_m}x{tile.block_n} w{tile.warps} s{tile.stages} {source}"
            found = problems(arch, figures, clean=arch in architectures.RDNA3_PLUS)
            per_tile = figures.per_tile(block_m, tile.block_n)
            yield Row(arch, dim, label, figures, per_tile, problems=found)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=("attention", "paged", "gemm"))
    parser.add_argument("--arch", nargs="+", choices=architectures.FAMILIES, metavar="GFX")
    parser.add_argument("--dim", nargs="+", type=int)
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--causal", action="store_true")
    parser.add_argument("--mask", choices=MASKS, help="for attention")
    parser.add_argument(
        "--all-tiles", action="store_true", help="not only the first candidates; paged lists all"
    )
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
    if args.only in (None, "attention"):
        groups = [
            attention_rows(
                arch, dim, causal=args.causal, mask=args.mask, compare=bool(vllm), **common
            )
            for arch in args.arch or RDNA
            for dim in args.dim or DIMS
        ]
        clean &= print_table("Attention, with instructions per 16x16 scores", groups)
    if args.only in (None, "paged"):
        every = common | {"candidates": slice(None)}  # Each of them must have clean loops.
        for form, layout in itertools.product(("prefill", "decode"), LAYOUTS):
            groups = [
                paged_rows(arch, dim, layout, decode=form == "decode", **every)
                for arch in args.arch or RDNA
                for dim in args.dim or PAGED_DIMS
            ]
            title = f"Paged {form}, {layout} cache, with instructions per 16x16 scores"
            clean &= print_table(title, groups)
    if args.only in (None, "gemm"):
        groups = [gemm_rows(arch, **common) for arch in args.arch or RDNA + INSTINCT]
        clean &= print_table("GEMM, with instructions per 16x16x16 product", groups)
    return int(not clean)


if __name__ == "__main__":
    sys.exit(main())
