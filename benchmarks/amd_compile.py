"""Compile a Triton launch for an AMD GPU that need not be here, and count what comes out.

    figures = compile_for("gfx1151", kernel, *args, **kwargs)  # As in kernel[grid](*args, **kwargs)

Arguments are specialised as the JIT would on that card; CPU tensors will do. The kernel must have
been defined without TRITON_INTERPRET. The figures are counts of code, never timings.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

_MATRIX = re.compile(r"v_(wmma|mfma)")
_LOAD = re.compile(r"(global|buffer|flat)_load")
_VECTOR = re.compile(r"_(b64|b96|b128|dwordx[234])\b")


@dataclass(frozen=True)
class Figures:
    registers: int
    spills: int
    """Vector registers that the kernel spills anywhere."""
    shared_bytes: int
    warps: int
    loop: tuple[str, ...]
    """The inner loop's opcodes: of the loops with most matrix instructions, the shortest."""
    is_nested: bool = False
    """Whether it holds another loop, whose opcodes are listed once however often they run."""

    @property
    def loop_matrix(self) -> int:
        return _matrix_count(self.loop)

    @property
    def loop_spills(self) -> int:
        return sum(opcode.startswith("scratch_") for opcode in self.loop)

    @property
    def loop_loads(self) -> int:
        return sum(bool(_LOAD.match(opcode)) for opcode in self.loop)

    @property
    def loop_vector_loads(self) -> int:
        """Loads of at least 8 bytes per lane."""
        return sum(bool(_LOAD.match(opcode) and _VECTOR.search(opcode)) for opcode in self.loop)

    def per_tile(self, rows: int, columns: int) -> float:
        """Instructions of all warps per 16x16 results, if one pass makes `rows` x `columns`."""
        return len(self.loop) * self.warps * 256 / (rows * columns)


@dataclass
class _Loop:
    opcodes: list[str] = field(default_factory=list)
    """Its own, without those of the loops inside it."""
    parent: str = ""
    """The outermost loop around it, if any."""
    callers: list[tuple[str, int]] = field(default_factory=list)
    """The files and lines that lead to its matrix instructions, the kernel's own last."""


def compile_for(arch: str, kernel: Any, /, *args: Any, **kwargs: Any) -> Figures:
    compiled = compile_launch(amd_target(arch), kernel, args, kwargs)
    return _figures(compiled, inner_loop(compiled.asm["amdgcn"]))


def each_matrix_loop(compiled: Any, *, outside: Any) -> list[Figures]:
    """Figures for each outermost loop with matrix instructions, in the order of the source.

    A loop includes those inside it. The loops of the Triton function `outside` are left out.
    """
    source, first = inspect.getsourcelines(outside.fn)
    file = Path(inspect.getfile(outside.fn)).name
    left_out = {(file, line) for line in range(first, first + len(source))}
    loops = _loops(compiled.asm["amdgcn"])
    parents = {loop.parent for loop in loops.values()}
    nests: dict[str, _Loop] = defaultdict(_Loop)
    for header, loop in loops.items():
        nest = nests[loop.parent or header]
        nest.opcodes += loop.opcodes
        nest.callers += loop.callers
    kept = [key for key, x in nests.items() if x.callers and left_out.isdisjoint(x.callers)]
    kept.sort(key=lambda key: nests[key].callers[-1])
    return [_figures(compiled, tuple(nests[key].opcodes), is_nested=key in parents) for key in kept]


def variant(arch: str, kernel: Any, /, *args: Any, **kwargs: Any) -> str:
    """What the JIT would specialise on. Two launches with the same answer share one compilation."""
    return repr(_binder(arch, kernel)(*args, **kwargs)[1:])


def compile_launch(
    target: GPUTarget, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """The steps of a JIT launch up to the binary. Triton has no public way to aim them."""
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, signature, constants, attributes = kernel._pack_args(
        backend, kwargs, *bind(*args, **kwargs)
    )
    source = ASTSource(kernel, signature, constants, attributes)
    return triton.compile(source, target=target, options=options.__dict__)


def inner_loop(assembly: str) -> tuple[str, ...]:
    loops = [loop.opcodes for loop in _loops(assembly).values()]
    return tuple(min(loops, key=lambda loop: (-_matrix_count(loop), len(loop)), default=()))


def amd_target(arch: str) -> GPUTarget:
    return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)


@functools.cache
def _binder(arch: str, kernel: Any) -> Any:
    backend = make_backend(amd_target(arch))
    return create_function_from_signature(kernel.signature, kernel.params, backend)


def _figures(compiled: Any, loop: tuple[str, ...], *, is_nested: bool = False) -> Figures:
    assembly = compiled.asm["amdgcn"]
    return Figures(
        registers=_field(assembly, "vgpr_count"),
        spills=_field(assembly, "vgpr_spill_count"),
        shared_bytes=compiled.metadata.shared,
        warps=compiled.metadata.num_warps,
        loop=loop,
        is_nested=is_nested,
    )


def _loops(assembly: str) -> dict[str, _Loop]:
    # LLVM's comments name each block's loop, wherever it placed the block.
    loops: dict[str, _Loop] = defaultdict(_Loop)
    block = header = location = ""
    for line in assembly.splitlines():
        if start := re.match(r"\.L(BB\w+):|; %bb\.\d+:", line):
            block, header = start[1], ""
        if "Loop Header" in line:
            header = block
        elif parent := re.search(r"Parent Loop (\w+) Depth=1\b", line):
            loops[block].parent = parent[1]
        elif member := re.search(r"in Loop: Header=(\w+)", line):
            header = member[1]
        elif re.match(r"\s+\.loc\s", line):
            location = line
        elif header and (opcode := re.match(r"\s+([a-z]\w+)", line)):
            loops[header].opcodes.append(opcode[1])
            if _MATRIX.match(opcode[1]):
                callers = re.findall(r"(\w+\.py):(\d+)", location)
                loops[header].callers += [(file, int(number)) for file, number in callers]
    return loops


def _matrix_count(opcodes: list[str] | tuple[str, ...]) -> int:
    return sum(bool(_MATRIX.match(opcode)) for opcode in opcodes)


def _field(assembly: str, name: str) -> int:
    return int(re.findall(rf"\.{name}:\s+(\d+)", assembly)[0])
