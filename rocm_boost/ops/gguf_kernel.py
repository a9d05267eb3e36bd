"""GGUF blocks to floats in one pass, in portable Triton. `gguf.py` launches it.

Each step is rounded to float16 where Diffusers rounds it, so multiplying and adding must not fuse.
`block` points to a block's words, `at` counts its bytes, and `place` counts its values.
"""

# Triton reads annotations as instructions to its compiler, so most arguments must have none.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl

from rocm_boost.ops.portable import narrow

_EACH_BYTE = tl.constexpr(0x01010101)


@triton.jit
def _from_byte(block, at):
    """The word that holds this byte, shifted to start with it."""
    size: tl.constexpr = block.dtype.element_ty.primitive_bitwidth // 8
    return tl.load(block + at // size).to(tl.int32) >> at % size * 8


@triton.jit
def _four_bytes(block, at):
    if block.dtype.element_ty == tl.int32:
        word = tl.load(block + at // 4)
    else:
        word = _from_byte(block, at) | _from_byte(block, at + 2) << 16
    return word


@triton.jit
def _float_at(block, at):
    return _from_byte(block, at).to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def _as_float(code, ZERO: tl.constexpr):
    """`code - ZERO`, for a code under 1,024. It is exact, and quicker than a conversion."""
    return (code | 0x6400).to(tl.uint16).to(tl.float16, bitcast=True) - (1024.0 + ZERO)


@triton.jit
def _fields(block, at, place, BITS: tl.constexpr, RUN: tl.constexpr):
    """Four values' fields, one to a byte. Values fill the low bits of RUN bytes, then the next."""
    layers: tl.constexpr = 8 // BITS
    word = _four_bytes(block, at + place // (RUN * layers) * RUN + place % RUN)
    return word >> place // RUN % layers * BITS & ((1 << BITS) - 1) * _EACH_BYTE


@triton.jit
def _fifth_bits(block, at, place):
    """The same for bits that lie in the order of their values. The product spreads them out."""
    bits = _from_byte(block, at + place // 8) >> place % 8 & 15
    return (bits * 0x204081 & _EACH_BYTE) << 4


@triton.jit
def _four_codes(block, place, TYPE: tl.constexpr):
    if TYPE == "Q4_0" or TYPE == "IQ4_NL":
        codes = _fields(block, 2, place, 4, 16)
    elif TYPE == "Q4_1":
        codes = _fields(block, 4, place, 4, 16)
    elif TYPE == "Q5_0":
        codes = _fields(block, 6, place, 4, 16) | _fifth_bits(block, 2, place)
    elif TYPE == "Q5_1":
        codes = _fields(block, 8, place, 4, 16) | _fifth_bits(block, 4, place)
    elif TYPE == "Q8_0":
        codes = _four_bytes(block, 2 + place) ^ ~(0x7F * _EACH_BYTE)  # Adds 128 to each.
    elif TYPE == "Q2_K":
        codes = _fields(block, 16, place, 2, 32)
    elif TYPE == "Q3_K":
        codes = _fields(block, 32, place, 2, 32) | _fields(block, 0, place, 1, 32) << 2
    elif TYPE == "Q4_K":
        codes = _fields(block, 16, place, 4, 32)
    elif TYPE == "Q5_K":
        codes = _fields(block, 48, place, 4, 32) | _fields(block, 16, place, 1, 32) << 4
    elif TYPE == "Q6_K":
        codes = _fields(block, 0, place, 4, 64) | _fields(block, 128, place, 2, 32) << 4
    else:
        tl.static_assert(TYPE == "IQ4_XS")
        codes = _fields(block, 8, place, 4, 16)
    return codes


@triton.jit
def _six_bits(block, at, SHIFT: tl.constexpr, part):
    """A scale or minimum of Q4_K and Q5_K. The last four borrow the top bits of the first four."""
    first = _from_byte(block, at + part % 4)
    last = _from_byte(block, 12 + part % 4) >> SHIFT & 15 | first >> 2 & 48
    return _as_float(tl.where(part < 4, first & 63, last), 0)


@triton.jit
def _level(code):
    """IQ4's 16 levels, from -127 to 113. The words hold each plus 127, from the low byte up."""
    low = tl.where(code < 4, 0x3E2C1700, 0x75695C4E)
    high = tl.where(code < 12, 0xA5988C80 - 2**32, 0xF0D8C4B4 - 2**32)
    return _as_float(tl.where(code < 8, low, high) >> (code & 3) * 8 & 255, 127).to(tl.float32)


@triton.jit
def _values(block, place, column, TYPE: tl.constexpr):
    """Eight values from each place on."""
    low, high = _four_codes(block, place, TYPE), _four_codes(block, place + 4, TYPE)
    code = tl.where(column < 4, low[:, None], high[:, None]) >> column % 4 * 8 & 255
    if TYPE == "Q4_0":
        values = _float_at(block, 0)[:, None] * _as_float(code, 8)
    elif TYPE == "Q5_0":
        values = _float_at(block, 0)[:, None] * _as_float(code, 16)
    elif TYPE == "Q8_0":
        values = _float_at(block, 0)[:, None] * _as_float(code, 128)
    elif TYPE == "Q4_1" or TYPE == "Q5_1":
        values = _float_at(block, 0)[:, None] * _as_float(code, 0) + _float_at(block, 2)[:, None]
    elif TYPE == "Q2_K":
        both = _from_byte(block, place // 16)
        scale = _float_at(block, 80) * _as_float(both & 15, 0)
        minimum = _float_at(block, 82) * _as_float(both >> 4 & 15, 0)
        values = scale[:, None] * _as_float(code, 0) - minimum[:, None]
    elif TYPE == "Q3_K":
        part = place // 16
        factor = _from_byte(block, 96 + part % 8) >> part // 8 * 4 & 15
        factor |= (_from_byte(block, 104 + part % 4) >> part // 4 * 2 & 3) << 4
        values = (_float_at(block, 108) * _as_float(factor, 32))[:, None] * _as_float(code, 4)
    elif TYPE == "Q4_K" or TYPE == "Q5_K":
        scale = _float_at(block, 0) * _six_bits(block, 4, 0, place // 32)
        minimum = _float_at(block, 2) * _six_bits(block, 8, 4, place // 32)
        values = scale[:, None] * _as_float(code, 0) - minimum[:, None]
    elif TYPE == "Q6_K":
        factor = _from_byte(block, 192 + place // 16) & 255 ^ 128
        values = (_float_at(block, 208) * _as_float(factor, 128))[:, None] * _as_float(code, 32)
    elif TYPE == "IQ4_NL":
        values = _float_at(block, 0).to(tl.float32)[:, None] * _level(code)
    else:
        part = place // 32
        factor = _four_bytes(block, 4) >> part * 4 & 15
        factor |= (_from_byte(block, 2) >> part * 2 & 3) << 4
        scale = _float_at(block, 0) * _as_float(factor, 32)
        values = scale.to(tl.float32)[:, None] * _level(code)
    return values


@triton.jit(do_not_specialize=["groups"])
def gguf_kernel(
    data,
    out,
    groups: tl.int64,  # Of eight values.
    TYPE: tl.constexpr,
    VALUES: tl.constexpr,  # In a block.
    BYTES: tl.constexpr,  # In a block.
    WORD_BYTES: tl.constexpr,
    GROUPS: tl.constexpr,  # In a program, which takes whole blocks.
):
    WORDS: tl.constexpr = BYTES // WORD_BYTES
    data = data.to(tl.pointer_type(tl.int32 if WORD_BYTES == 4 else tl.uint16))
    program = tl.program_id(0).to(tl.int64)
    data += program * (GROUPS * 8 // VALUES * WORDS)
    out += program * (GROUPS * 8)
    count = tl.minimum(groups - program * GROUPS, GROUPS).to(tl.int32)
    group, column = tl.arange(0, GROUPS), tl.arange(0, 8)[None, :]
    offsets, inside = group[:, None] * 8 + column, (group < count)[:, None]

    if TYPE == "BF16":
        values = (tl.load(data + offsets, inside).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        # Groups past the end read the first block, so that no load needs a mask.
        block = data + tl.where(group < count, group * 8 // VALUES * WORDS, 0)
        values = _values(block, group * 8 % VALUES, column, TYPE)
    if values.dtype != out.dtype.element_ty:
        values = narrow(values.to(tl.float32), out.dtype.element_ty)
    tl.store(out + offsets, values, inside)
