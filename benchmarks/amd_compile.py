"""Compile a Triton launch for an AMD GPU that need not be here, and count what comes out.

    figures = compile_for("gfx1151", kernel, *args, **kwargs)  # As in kernel[grid](*args, **kwargs)

Arguments are specialised as the JIT would on that card; CPU tensors will do. The kernel must have
been defined without TRITON_INTERPRET. The figures are counts of code, never timings.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass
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


def compile_for(arch: str, kernel: Any, /, *args: Any, **kwargs: Any) -> Figures:
    compiled = compile_launch(amd_target(arch), kernel, args, kwargs)
    assembly = compiled.asm["amdgcn"]
    return Figures(
        registers=_field(assembly, "vgpr_count"),
        spills=_field(assembly, "vgpr_spill_count"),
        shared_bytes=compiled.metadata.shared,
        warps=compiled.metadata.num_warps,
        loop=inner_loop(assembly),
    )


def variant(arch: str, kernel: Any, /, *args: Any, **kwargs: Any) -> str:
    """What the JIT would specialise on. Two launches with the same answer share one compilation."""
    bind = create_function_from_signature(
        kernel.signature, kernel.params, make_backend(amd_target(arch))
    )
    return repr(bind(*args, **kwargs)[1:])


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
    # LLVM's comments name each block's loop, wherever it placed the block.
    loops: dict[str, list[str]] = defaultdict(list)
    block = header = ""
    for line in assembly.splitlines():
        if start := re.match(r"\.L(BB\w+):|; %bb\.\d+:", line):
            block, header = start[1], ""
        if "Loop Header" in line:
            header = block
        elif member := re.search(r"in Loop: Header=(\w+)", line):
            header = member[1]
        elif header and (opcode := re.match(r"\s+([a-z]\w+)", line)):
            loops[header].append(opcode[1])
    return tuple(
        min(loops.values(), key=lambda loop: (-_matrix_count(loop), len(loop)), default=())
    )


def amd_target(arch: str) -> GPUTarget:
    return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)


def _matrix_count(opcodes: list[str] | tuple[str, ...]) -> int:
    return sum(bool(_MATRIX.match(opcode)) for opcode in opcodes)


def _field(assembly: str, name: str) -> int:
    return int(re.findall(rf"\.{name}:\s+(\d+)", assembly)[0])
