"""Arithmetic that means the same on every Triton backend, the CPU interpreter included."""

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
def round_to_bfloat16(x):
    """Round to nearest, ties away from zero, in two integer operations. A NaN may be lost."""
    bits = (x.to(tl.uint32, bitcast=True) + 0x8000) >> 16
    return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """float32 to a 16-bit type, rounding to nearest."""
    if INTERPRETED and dtype == tl.bfloat16:  # The interpreter's own cast truncates.
        result = round_to_bfloat16(tl.where(x == x, x, float("nan")))
    else:
        result = x.to(dtype)
    return result
