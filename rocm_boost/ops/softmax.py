"""The steps of a softmax that meets its keys a tile at a time. Our attention kernels share them.

A program keeps `sums`: each row's sum of weights, then its sums of weighted values for the main and
the tail columns. `values` are a tile's main and tail columns. `scale` is positive, and in base 2.
"""

# Triton reads annotations as instructions to its compiler, so most arguments must have none.
# Triton 3.5 cannot take `min` or `max` of constants, hence the conditional expressions.
# ruff: noqa: ANN001, ANN201, ANN202, FURB110, FURB136
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl

from rocm_boost.ops.portable import dot

_EXCESS = tl.constexpr(2.0**-8)
"""In base 2, what cutting a weight to bfloat16 takes off it on average."""
_WITHOUT_EXCESS = tl.constexpr(2.0 ** -(2.0**-8))


@triton.jit
def pin(tile):
    """The identity, at no cost in the final code. Triton moves no change of layout across it."""
    return tl.where(tl.arange(0, tile.shape[0])[:, None] >= 0, tile, tl.zeros_like(tile))


@triton.jit
def empty(S: tl.constexpr):
    """Each row's largest score so far, and sums of nothing."""
    ROWS: tl.constexpr = S.block_m  # Triton 3.6 takes no attribute inside a list.
    MAIN: tl.constexpr = S.main
    TAIL: tl.constexpr = S.tail if S.tail else 1
    mass = tl.zeros([ROWS], tl.float32)
    sums = (mass, tl.zeros([ROWS, MAIN], tl.float32), tl.zeros([ROWS, TAIL], tl.float32))
    return tl.full([ROWS], float("-inf"), tl.float32), sums


@triton.jit
def _accumulate(sums, weights, values, S: tl.constexpr):
    mass, total, total_tail = sums
    v, v_tail = values
    if v.dtype == tl.bfloat16:
        # Most AMD GPUs have no instruction that rounds to bfloat16. Cutting the low bits off is
        # about as accurate, provided that `mass` adds up the cut weights: the bias divides out.
        bits = weights.to(tl.uint32, bitcast=True)
        if S.has_sinks:  # A sink's weight is never cut, so the bias would stay.
            bits = tl.minimum(bits, 0x7FC00000) + 0x8000
        bits &= 0xFFFF0000
        mass += tl.sum(bits.to(tl.float32, bitcast=True), 1)
        weights = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        mass += tl.sum(weights, 1)
        weights = weights.to(v.dtype)
    total = dot(weights, v, total)
    if S.tail:
        total_tail = dot(weights, v_tail, total_tail)
    return mass, total, total_tail


@triton.jit
def add_carefully(peak, sums, scores, visible, values, scale, S: tl.constexpr):
    """Add a tile, keeping every weight relative to its row's largest score so far.

    `visible` is None where every row sees every key.
    """
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    origin = new_peak
    if visible is not None:  # A row may have seen no key yet, and inf - inf is NaN.
        origin = tl.where(new_peak == float("-inf"), 0.0, new_peak)
    # Subtract, then scale. One fused multiply-add would leave the rounding error of
    # `origin * scale` in the exponent, and for large scores that alone overflows.
    weights = tl.exp2((scores - origin[:, None]) * scale)
    decay = tl.exp2((peak - origin) * scale)
    mass, total, total_tail = sums
    sums = (mass * decay, total * decay[:, None], total_tail * decay[:, None])
    return new_peak, _accumulate(sums, weights, values, S)


@triton.jit
def scaled(sums, factor):
    mass, total, total_tail = sums
    return mass * factor, total * factor, total_tail * factor


@triton.jit
def quick_shift(peak, scale):
    """What `add_quickly` adds to each scaled score.

    Softmax may be taken relative to any score, and bfloat16 has float32's range. So `peak` can stay
    as it is, unless a sum overflows or the rounding of `peak * scale` is large enough to matter.
    """
    # The small excess outweighs that rounding, so a tie with `peak` is cut to exactly 1.
    return 2.0**-11 - peak * scale


@triton.jit
def add_quickly(shift, sums, scores, values, scale, S: tl.constexpr):
    """Add a whole tile of bfloat16, with no maximum to find and no sums to rescale."""
    return _accumulate(sums, tl.exp2(tl.fma(scores, scale, shift[:, None])), values, S)


@triton.jit
def add_rescaling(top, sums, scores, values, scale, S: tl.constexpr):
    """`add_carefully` for a whole tile of bfloat16, in fewer instructions.

    `top` is each row's largest scaled score so far. The sums are right if `is_precise(top)` holds.
    """
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    decay = tl.exp2(top - new_top)
    # With the excess, cutting the low bits off rounds a weight, and makes the largest exactly 1.
    weights = tl.exp2(tl.fma(scores, scale, -new_top[:, None] + _EXCESS))
    mass, total, total_tail = sums
    mass = mass * decay + tl.sum(weights, 1) * _WITHOUT_EXCESS
    weights = (weights.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16)
    weights = weights.to(tl.bfloat16, bitcast=True)
    total = dot(weights, values[0], total * decay[:, None])
    if S.tail:
        total_tail = dot(weights, values[1], total_tail * decay[:, None])
    sums = (mass, total, total_tail)
    return new_top, sums


@triton.jit
def is_precise(top):
    """Whether float32 resolves `add_rescaling`'s excess beside these scaled scores."""
    return tl.min((tl.abs(top) < 2.0**14).to(tl.int32), 0) == 1


@triton.jit
def has_held(shift, sums, was_used, was_lowered=None):
    """Whether the sums are still right after `add_quickly`.

    `was_lowered` says that the weights were made tiny, so that tiny values may have been lost.
    """
    mass, total, total_tail = sums
    size = tl.sum(tl.abs(total), 1) + tl.sum(tl.abs(total_tail), 1)
    held = (mass + size < 2.0**125) & (tl.abs(tl.where(was_used, shift, 0.0)) < 2.0**11)
    if was_lowered is not None:
        held &= tl.where(was_lowered, size, 1.0) > 2.0**-108
    return tl.min(held.to(tl.int32), 0) == 1


@triton.jit
def reciprocal(mass):
    """No key in sight gives zeros."""
    return 1.0 / tl.where(mass == 0.0, 1.0, mass)


@triton.jit
def paired_rows(FIRST: tl.constexpr, WIDTH: tl.constexpr, S: tl.constexpr):
    """The even rows of a tile of values, and its columns, for `from_pairs`.

    The product with the values sums over rows. RDNA cannot transpose while it reads shared memory,
    so every warp would gather them 2 bytes at a time. With rows 2i and 2i + 1 in one thread's
    registers, the tile is stored transposed instead.
    """
    # Narrow strips spread a warp over more rows, and so its stores over more memory banks.
    STRIP: tl.constexpr = WIDTH if WIDTH < 32 else 32
    columns = FIRST + tl.arange(0, WIDTH // STRIP)[:, None, None] * STRIP
    columns += tl.arange(0, STRIP)[None, None, :]
    return 2 * tl.arange(0, S.block_n // 2)[None, :, None], columns


@triton.jit
def from_pairs(even, odd, WIDTH: tl.constexpr, S: tl.constexpr):
    return pin(tl.join(even, odd).permute(1, 3, 0, 2).reshape(S.block_n, WIDTH))
