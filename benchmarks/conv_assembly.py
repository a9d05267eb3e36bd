"""Compile the convolution kernel for AMD GPUs and print counts of its code. No GPU is needed.

    python -m benchmarks.conv_assembly [--arch gfx1151 ...] [--form odd ...] [--all-tiles]

The counts are not timings. The exit status is 1 if a tile spills in its loop, lacks matrix
instructions or takes too much shared memory.
"""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import triton

from benchmarks.amd_compile import Figures, compile_for
from benchmarks.conv_forms import FORMS, PRODUCTS, SIZES, conv_launch, shipped_tiles
from rocm_boost.hardware import architectures
from rocm_boost.ops.conv_tiles import ConvTile

CARDS = ("gfx1100", "gfx1151", "gfx1201")
_COLUMNS = "{:8} {:7} {:21} {:5} {:13} {:>9} {:>6} {:>6} | {:>6} {:>6} {:>6} {:>10}  {}"
_TITLES = (
    *("arch", "product", "form", "size", "tile", "registers", "spills", "shared"),
    *("spills", "length", "matrix", "per matrix", ""),
)


@dataclass(frozen=True)
class Row:
    arch: str
    product: str
    form: str
    size: str
    tile: ConvTile
    figures: Figures

    @property
    def problems(self) -> list[str]:
        f = self.figures
        broken = {
            "TOO MUCH SHARED MEMORY": f.shared_bytes > architectures.shared_memory(self.arch),
            "NO LOOP": not f.loop,
            # RDNA has none for float32.
            "NO MATRIX INSTRUCTIONS": self.product != "fp32" and not f.loop_matrix,
            "SPILLS IN THE LOOP": f.loop_spills,
        }
        return [problem for problem, found in broken.items() if found]

    def __str__(self) -> str:
        f, tile = self.figures, "{}x{}x{} w{}".format(*self.tile[:4])
        return _COLUMNS.format(
            *(self.arch, self.product, self.form, self.size, tile),
            *(f.registers, f.spills, f.shared_bytes, f.loop_spills, len(f.loop), f.loop_matrix),
            f"{len(f.loop) / f.loop_matrix:.1f}" if f.loop_matrix else "",
            ", ".join(self.problems),
        ).rstrip()


def conv_rows(
    arch: str, product: str, form: str, size: str, candidates: slice = slice(1)
) -> Iterator[Row]:
    for tile in shipped_tiles(architectures.family(arch) or "", product, FORMS[form])[candidates]:
        launch = conv_launch(FORMS[form], product, size, tile)
        figures = compile_for(arch, launch.kernel, *launch.args, **launch.options)
        yield Row(arch, product, form, size, tile, figures)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--arch", nargs="+", choices=architectures.FAMILIES, metavar="GFX", default=CARDS
    )
    parser.add_argument("--product", nargs="+", choices=PRODUCTS, default=list(PRODUCTS))
    parser.add_argument("--form", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--size", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--all-tiles", action="store_true", help="not only the first candidates")
    args = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("unset TRITON_INTERPRET: interpreted kernels cannot be compiled")
    print(f"Triton {triton.__version__}. Counts of compiled code, not timings.")
    print("Right of the bar: the inner loop. `split` is float32 as three bfloat16 products.")
    print(_COLUMNS.format(*_TITLES).rstrip())

    clean, candidates = True, slice(None if args.all_tiles else 1)
    cases = itertools.product(args.arch, args.product, args.form, args.size)
    for arch, product, form, size in cases:
        for row in conv_rows(arch, product, form, size, candidates):
            print(row, flush=True)
            clean &= not row.problems
    return int(not clean)


if __name__ == "__main__":
    sys.exit(main())
