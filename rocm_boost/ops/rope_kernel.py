"""Rotary embedding in one pass, in portable Triton. `rope.py` launches it."""

# Triton reads annotations as instructions to its compiler, so most arguments must have none.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl

from rocm_boost.ops.portable import narrow


@triton.jit
def _load_pairs(rows, inside, DIM: tl.constexpr, PAIRS: tl.constexpr, HALVES: tl.constexpr):
    """The first and the second of each pair in these rows, in float32."""
    if HALVES:
        column = tl.arange(0, PAIRS)[None, :]
        first = tl.load(rows + column, inside & (column < DIM // 2))
        second = tl.load(rows + DIM // 2 + column, inside & (column < DIM // 2))
    else:
        column = tl.arange(0, 2 * PAIRS)[None, :]
        both = tl.load(rows + column, inside & (column < DIM))
        first, second = tl.split(tl.reshape(both, [both.shape[0], PAIRS, 2]))
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _store_pairs(
    rows, first, second, inside, DIM: tl.constexpr, PAIRS: tl.constexpr, HALVES: tl.constexpr
):
    first, second = narrow(first, rows.dtype.element_ty), narrow(second, rows.dtype.element_ty)
    if HALVES:
        column = tl.arange(0, PAIRS)[None, :]
        tl.store(rows + column, first, inside & (column < DIM // 2))
        tl.store(rows + DIM // 2 + column, second, inside & (column < DIM // 2))
    else:
        column = tl.arange(0, 2 * PAIRS)[None, :]
        tl.store(rows + column, tl.interleave(first, second), inside & (column < DIM))


@triton.jit(do_not_specialize=range(4, 16))  # The sizes and strides.
def rope_kernel(
    x,
    out,
    cos,
    sin,  # None if `cos` holds complex numbers, each with its sine.
    tokens,
    heads,
    x_batch,
    x_token,
    x_head,
    out_batch,
    out_token,
    out_head,
    cos_batch,
    cos_token,
    sin_batch,
    sin_token,
    ALIGNMENT: tl.constexpr,  # The strides' unit.
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,  # Half of DIM, rounded up to a power of two.
    HALVES: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
):
    """A program reads its tokens' angles once, for several heads."""
    head_blocks, token_blocks = tl.cdiv(heads, HEADS), tl.cdiv(tokens, TOKENS)
    first_head = tl.program_id(0) % head_blocks * HEADS
    rest = tl.program_id(0) // head_blocks
    batch = (rest // token_blocks).to(tl.int64)
    token = (rest % token_blocks * TOKENS + tl.arange(0, TOKENS))[:, None]
    inside, token = token < tokens, token.to(tl.int64)

    cos += (batch * cos_batch + token * cos_token) * ALIGNMENT
    if sin is None:
        cos_first, sin_first = _load_pairs(cos, inside, DIM, PAIRS, False)
        cos_second, sin_second = cos_first, sin_first
    else:
        sin += (batch * sin_batch + token * sin_token) * ALIGNMENT
        cos_first, cos_second = _load_pairs(cos, inside, DIM, PAIRS, HALVES)
        sin_first, sin_second = _load_pairs(sin, inside, DIM, PAIRS, HALVES)

    x += (batch * x_batch + token * x_token) * ALIGNMENT
    out += (batch * out_batch + token * out_token) * ALIGNMENT
    for step in tl.static_range(HEADS):
        head = (first_head + step).to(tl.int64)
        is_real = inside & (head < heads)
        a, b = _load_pairs(x + head * x_head * ALIGNMENT, is_real, DIM, PAIRS, HALVES)
        first, second = a * cos_first - b * sin_first, b * cos_second + a * sin_second
        _store_pairs(out + head * out_head * ALIGNMENT, first, second, is_real, DIM, PAIRS, HALVES)
