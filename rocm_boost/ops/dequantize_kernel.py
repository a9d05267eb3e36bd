"""Rows of 4-bit weights to 16 bits, in portable Triton. `dequantize.py` launches it."""

# Triton reads annotations as instructions to its compiler, so most arguments must have none.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl

from rocm_boost.ops.portable import narrow


@triton.jit(do_not_specialize=["first_row", "scale_stride", "zero_stride"])
def dequantize_kernel(
    packed,
    scales,
    zeros,
    out,
    first_row: tl.int64,
    words,
    packed_stride,
    scale_stride,
    zero_stride,
    out_stride,
    GROUP_WORDS: tl.constexpr,
    ZERO: tl.constexpr,  # Used where `zeros` is None.
    BLOCK: tl.constexpr,
):
    blocks = tl.cdiv(words, BLOCK)
    out_row = (tl.program_id(0) // blocks).to(tl.int64)
    row = first_row + out_row
    word = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside, group = word < words, word // GROUP_WORDS

    scale = tl.load(scales + row * scale_stride + group, inside).to(tl.float32)
    if zeros is None:
        zero = tl.full([BLOCK], ZERO, tl.float32)
    elif zeros.dtype.element_ty == tl.int32:
        shared = tl.load(zeros + row // 8 * zero_stride + group, inside)
        zero = (shared >> (row % 8 * 4).to(tl.int32) & 15).to(tl.float32)
    else:
        zero = tl.load(zeros + row * zero_stride + group, inside).to(tl.float32)

    # A word holds its even columns in its low half, and its odd ones in its high half.
    column = tl.arange(0, 8)[None, :]
    bits = tl.load(packed + row * packed_stride + word, inside)[:, None]
    values = (bits >> (column // 2 * 4 + column % 2 * 16) & 15).to(tl.float32)
    weights = narrow((values - zero[:, None]) * scale[:, None], out.dtype.element_ty)
    tl.store(out + out_row * out_stride + (word[:, None] * 8 + column), weights, inside[:, None])
