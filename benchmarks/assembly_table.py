"""The rows that `kernel_assembly.py` prints, and the requirements that each must meet."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.amd_compile import Figures
from rocm_boost.hardware import architectures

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
            "nested" if f.is_nested else f"{self.per_tile:.1f}",
            "" if self.share is None else f"{self.share:.0%}",
            ", ".join(self.problems),
        ).rstrip()


def problems(arch: str, figures: Figures, *, clean: bool, share: float = 0) -> tuple[str, ...]:
    """Every tile must fit the card. With `clean`, its inner loop has requirements too."""
    broken = {
        "TOO MUCH SHARED MEMORY": figures.shared_bytes > architectures.shared_memory(arch),
        "NO MATRIX INSTRUCTIONS": not figures.loop_matrix,
        "NO VECTOR LOADS": clean and not figures.loop_vector_loads,
        "SPILLS IN THE LOOP": clean and figures.loop_spills,
        "NOT 20% UNDER vLLM": clean and share > 0.8,
    }
    return tuple(problem for problem, found in broken.items() if found)


def print_table(title: str, groups: list[Iterator[Row]]) -> bool:
    """Returns whether no row has a problem."""
    print(f"\n{title}. Right of the bar: the inner loop.")
    print(_COLUMNS.format(*_TITLES).rstrip())
    clean = True
    for group in groups:
        for row in group:
            print(row, flush=True)
            clean &= not row.problems
    return clean
