"""The vector ALU: instructions in which each lane computes a result of its own."""

import operator
import re

import numpy as np

from tests.emulator import cross_lane
from tests.emulator.assembly import EXEC_LO, NULL, VCC_LO
from tests.emulator.wave import MASK32, TYPES, mask_of, reader


def to_u32(x):
    return _saturate(x, 0, MASK32)


def _saturate(x, low, high):
    return (
        np.clip(np.nan_to_num(x.astype(np.float64)), low, high).astype(np.int64).astype(np.uint32)
    )


def _fma(a, b, c):
    return (a.astype(np.float64) * b + c).astype(np.float32)  # The product is exact in float64.


def _flush(x):
    """The transcendental unit takes a denormal for zero."""
    return np.where(abs(x) < 2.0**-126, x * np.float32(0), x)


def _div_fixup(quotient, denominator, numerator):
    # Our v_div_scale never scales, so this covers the range in which the real one would.
    ordinary = (abs(denominator) > 2.0**-96) & (abs(denominator) < 2.0**96) & np.isfinite(numerator)
    return np.where(ordinary, quotient, numerator / denominator)


def _join(high, low):
    return high.astype(np.uint64) << 32 | low


def _perm(a, b, selectors):
    # Selectors 0 to 7 pick a byte, 8 to 11 spread a sign, 12 gives zeros and the rest give ones.
    data = _join(a, b).view(np.uint8).reshape(32, 8)
    choices = np.empty((32, 14), np.uint8)
    choices[:, :8], choices[:, 8:12], choices[:, 12:] = data, (data[:, 1::2] >> 7) * 255, (0, 255)
    picks = np.minimum(selectors.view(np.uint8), 13).reshape(32, 4)
    return choices[np.arange(32)[:, None], picks].view(np.uint32)[:, 0]


def _field(a, start, width):
    return a >> (start & 31) & (1 << (width & 31)) - 1


def _signed_field(a, start, width):
    top = 1 << (width & 31) >> 1
    return (_field(a, start, width) ^ top) - top


def _low24(a):
    return a << 8 >> 8  # This extends the sign of a signed type only.


def _pack(low, high):
    return high.view(np.uint16).astype(np.uint32) << 16 | low.view(np.uint16)


_OPERATIONS = {
    # Bits.
    **dict.fromkeys(("mov_b16", "mov_b32"), np.copy),
    **dict.fromkeys(("and_b16", "and_b32"), operator.and_),
    **dict.fromkeys(("or_b16", "or_b32"), operator.or_),
    **dict.fromkeys(("xor_b16", "xor_b32"), operator.xor),
    **dict.fromkeys(("cndmask_b16", "cndmask_b32"), lambda a, b, mask: np.where(mask, b, a)),
    "not_b32": operator.invert,
    "or3_b32": lambda a, b, c: a | b | c,
    "xor3_b32": lambda a, b, c: a ^ b ^ c,
    "and_or_b32": lambda a, b, c: a & b | c,
    "bfi_b32": lambda a, b, c: a & b | ~a & c,
    "bfe_u32": _field,
    "bfe_i32": _signed_field,
    "bfrev_b32": lambda a: np.array([int(f"{x:032b}"[::-1], 2) for x in a], np.uint32),
    "perm_b32": _perm,
    "pack_b32_f16": _pack,
    # Shifts.
    "lshlrev_b16": lambda n, a: a << (n & 15),
    "lshlrev_b32": lambda n, a: a << (n & 31),
    "lshlrev_b64": lambda n, a: a << (n & 63),
    "lshrrev_b16": lambda n, a: a >> (n & 15),
    "lshrrev_b32": lambda n, a: a >> (n & 31),
    "lshrrev_b64": lambda n, a: a >> (n & 63),
    "ashrrev_i16": lambda n, a: a >> (n & 15),
    "ashrrev_i32": lambda n, a: a >> (n & 31),
    "ashrrev_i64": lambda n, a: a >> (n & 63),
    "alignbit_b32": lambda a, b, n: (_join(a, b) >> (n & 31)).astype(np.uint32),
    "add_lshl_u32": lambda a, b, n: (a + b) << (n & 31),
    "lshl_add_u32": lambda a, n, c: (a << (n & 31)) + c,
    "lshl_or_b32": lambda a, n, c: a << (n & 31) | c,
    # Integers.
    **dict.fromkeys(("add_nc_u16", "add_nc_u32"), operator.add),
    **dict.fromkeys(("sub_nc_u16", "sub_nc_u32"), operator.sub),
    "subrev_nc_u32": lambda a, b: b - a,
    "add3_u32": lambda a, b, c: a + b + c,
    "xad_u32": lambda a, b, c: (a ^ b) + c,
    "mul_lo_u32": operator.mul,
    "mul_hi_i32": lambda a, b: (a.astype(np.int64) * b >> 32).astype(np.int32),
    "mul_hi_u32": lambda a, b: (a.astype(np.uint64) * b >> 32).astype(np.uint32),
    **dict.fromkeys(("mul_i32_i24", "mul_u32_u24"), lambda a, b: _low24(a) * _low24(b)),
    **dict.fromkeys(("mad_i32_i24", "mad_u32_u24"), lambda a, b, c: _low24(a) * _low24(b) + c),
    **dict.fromkeys(("min_i32", "min_u32"), np.minimum),
    **dict.fromkeys(("max_i32", "max_u32"), np.maximum),
    "min3_i32": lambda a, b, c: np.minimum(np.minimum(a, b), c),
    "max3_i32": lambda a, b, c: np.maximum(np.maximum(a, b), c),
    "med3_i32": lambda a, b, c: np.sort([a, b, c], axis=0)[1],
    "maxmin_i32": lambda a, b, c: np.minimum(np.maximum(a, b), c),
    # Floats.
    **dict.fromkeys(("add_f16", "add_f32"), operator.add),
    **dict.fromkeys(("sub_f16", "sub_f32"), operator.sub),
    **dict.fromkeys(("subrev_f16", "subrev_f32"), lambda a, b: b - a),
    **dict.fromkeys(("mul_f16", "mul_f32"), operator.mul),
    **dict.fromkeys(("fma_f32", "fmac_f32", "fmaak_f32", "fmamk_f32", "div_fmas_f32"), _fma),
    "min_f32": np.fmin,
    "max_f32": np.fmax,
    "max3_f32": lambda a, b, c: np.fmax(np.fmax(a, b), c),
    "exp_f32": lambda a: _flush(np.exp2(a.astype(np.float64)).astype(np.float32)),
    **dict.fromkeys(("rcp_f32", "rcp_iflag_f32"), lambda a: _flush(1 / _flush(a))),
    "ldexp_f32": np.ldexp,
    "trunc_f32": np.trunc,
    "div_fixup_f32": _div_fixup,
    # Conversions.
    **dict.fromkeys(("cvt_f32_f16", "cvt_f32_i32", "cvt_f32_u32"), lambda a: a.astype(np.float32)),
    "cvt_f32_ubyte0": lambda a: (a & 0xFF).astype(np.float32),
    "cvt_f16_f32": lambda a: a.astype(np.float16),
    "cvt_i32_f32": lambda a: _saturate(a, -(2**31), 2**31 - 1),
    "cvt_u32_f32": to_u32,
}
_CLAMPED = {"sub_nc_u32": lambda a, b: np.maximum(a, b) - b}
# Any other opcode ends with the type of all its sources.
_SOURCE_TYPES = {
    "cndmask_b16": ("b16", "b16", "mask"),
    "cndmask_b32": ("b32", "b32", "mask"),
    "bfe_i32": ("u32", "u32", "u32"),
    "cvt_f32_ubyte0": ("u32",),
    "lshlrev_b64": ("u32", "b64"),
    "lshrrev_b64": ("u32", "b64"),
    "ashrrev_i64": ("i32", "i64"),
    "ldexp_f32": ("f32", "i32"),
}
COMPARISONS = {
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    # The rest differ from those only for a NaN.
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "u": lambda a, b: np.isnan(a) | np.isnan(b),
    "neq": operator.ne,
    "nlt": lambda a, b: ~(a < b),
    "nle": lambda a, b: ~(a <= b),
    "ngt": lambda a, b: ~(a > b),
    "nge": lambda a, b: ~(a >= b),
}
_WITH_CARRY = {
    "add": lambda a, b, carry=0: a + b + carry,
    "sub": lambda a, b, carry=0: a - b - carry,
    "subrev": lambda a, b, carry=0: b - a - carry,
}


def decode(instruction):
    for pattern, decoder in _SPECIAL_FORMS.items():
        if match := re.fullmatch(pattern, instruction.opcode):
            return decoder(instruction, *match.groups())
    compute = _computation(instruction.opcode.removeprefix("v_"), instruction)
    return lambda wave: wave.write(*compute(wave))


def decode_dual(halves):
    """VOPD issues two instructions as one. Both read before either writes."""
    computations = [_computation(half.opcode.removeprefix("v_dual_"), half) for half in halves]

    def step(wave):
        for result in [compute(wave) for compute in computations]:
            wave.write(*result)

    return step


def _computation(name, instruction):
    """A function from a wave to the arguments of `Wave.write`."""
    _, operands, modifiers = instruction
    function = (_CLAMPED if modifiers.pop("clamp", False) else _OPERATIONS)[name]
    target, *sources = operands
    if "16" in name:
        *sources, target = _select_halves([*sources, target], modifiers)
    if name.startswith("fmac"):
        sources.append(target)
    elif name.startswith("cndmask") and len(sources) == 2:
        sources.append(VCC_LO)
    kinds = _SOURCE_TYPES.get(name) or [name.rpartition("_")[2]] * len(sources)
    readers = [reader(source, kind) for source, kind in zip(sources, kinds, strict=True)]
    if "row_mask" not in modifiers:
        return lambda wave: (target, function(*[read(wave) for read in readers]))
    shuffle = cross_lane.dpp(modifiers)

    def compute(wave):
        first, *rest = (read(wave) for read in readers)
        first, lanes = shuffle(wave, first)
        return target, function(first, *rest), lanes

    return compute


def _select_halves(operands, modifiers):
    selected = dict(enumerate(modifiers.pop("op_sel", ())))
    return [x._replace(high=True) if selected.get(i) else x for i, x in enumerate(operands)]


def _compare(instruction, writes_exec, condition, kind):
    test, target = COMPARISONS[condition], EXEC_LO if writes_exec else instruction.operands[0]
    a, b = (reader(source, kind) for source in instruction.operands[-2:])
    return lambda wave: wave.write_scalar(target, mask_of(test(a(wave), b(wave)) & wave.active))


def _add_with_carry(instruction, name):
    function = _WITH_CARRY[name]
    target, carry_out, *sources = instruction.operands
    readers = [reader(x, kind) for x, kind in zip(sources, ("u32", "u32", "mask"), strict=False)]

    def step(wave):
        result = function(*[read(wave).astype(np.int64) for read in readers])
        wave.write(target, result.astype(np.uint32))
        wave.write_scalar(carry_out, mask_of((result >> 32 != 0) & wave.active))

    return step


def _wide_multiply_add(instruction, wide, narrow):
    target, carry_out, *sources = instruction.operands
    if carry_out.first != NULL:
        raise NotImplementedError
    a, b, c = map(reader, sources, (narrow, narrow, wide))
    return lambda wave: wave.write(target, a(wave).astype(TYPES[wide]) * b(wave) + c(wave))


def _mixed_fma(instruction, result):
    """Here op_sel_hi says which sources are float16, and op_sel in which half they are."""
    _, (target, *sources), modifiers = instruction
    kinds = ["f16" if half else "f32" for half in modifiers.pop("op_sel_hi", (0, 0, 0))]
    a, b, c = map(reader, _select_halves(sources, modifiers), kinds)
    target, dtype = target._replace(high=result == "hi_f16"), TYPES[result[-3:]]
    return lambda wave: wave.write(target, _fma(a(wave), b(wave), c(wave)).astype(dtype))


def _packed(instruction, name):
    """Two 16-bit operations. op_sel picks each source's half for the low result, op_sel_hi for the
    high one."""
    _, (target, *sources), modifiers = instruction
    function, kind = _OPERATIONS[name], name.rpartition("_")[2]

    def readers(selection, negation, default):
        highs = modifiers.pop(selection, [default] * len(sources))
        signs = modifiers.pop(negation, [0] * len(sources))
        halves = zip(sources, highs, signs, strict=True)
        return [reader(_half(x, high)._replace(neg=bool(neg)), kind) for x, high, neg in halves]

    both = readers("op_sel", "neg_lo", 0), readers("op_sel_hi", "neg_hi", 1)
    return lambda wave: wave.write(
        target, _pack(*(function(*[read(wave) for read in half]) for half in both))
    )


def _half(operand, high):
    if high and isinstance(operand.value, float):  # An inline float fills only the low half.
        return operand._replace(value=0)
    return operand._replace(high=bool(high))


def _div_scale(instruction):
    """It never scales: see `_div_fixup`."""
    target, scaled, source, _, _ = instruction.operands
    read = reader(source, "f32")

    def step(wave):
        wave.write(target, read(wave))
        wave.write_scalar(scaled, 0)

    return step


def _on_scalars(instruction, name):
    """RDNA 4's transcendental functions from one SGPR to another."""
    target, source = instruction.operands
    function, read = _OPERATIONS[name], reader(source, "f32")
    return lambda wave: wave.write_scalar(target, int(function(read(wave)).view(np.uint32)[0]))


_SPECIAL_FORMS = {
    r"v_cmp(x?)_([a-z]+)_(\w+)": _compare,
    r"v_(add|sub|subrev)_co(?:_ci)?_u32": _add_with_carry,
    r"v_mad(?:_co)?_([ui]64)_([ui]32)": _wide_multiply_add,
    r"v_fma_mix(_f32|lo_f16|hi_f16)": _mixed_fma,
    r"v_pk_(\w+16)": _packed,
    r"v_div_scale_f32": _div_scale,
    r"v_s_(\w+_f32)": _on_scalars,
}
