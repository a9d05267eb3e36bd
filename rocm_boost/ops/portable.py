"""Arithmetic that means the same on every Triton backend, the CPU interpreter included."""

# Triton reads annotations as instructions to its compiler, so most arguments must have none.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def dot(a, b, total=None):
    """`total + a @ b` in float32."""
    if INTERPRETED:  # The interpreter would multiply bfloat16's raw bits.
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, total)


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """float32 to a 16-bit type, rounding to nearest."""
    if INTERPRETED and dtype == tl.bfloat16:  # The interpreter's own cast truncates.
        bits = tl.where(x == x, x, float("nan")).to(tl.uint32, bitcast=True)
        bits += 0x7FFF + (bits >> 16 & 1)
        result = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(dtype)
    return result
