"""The scalar ALU. Its values are Python integers, which are cut to size as they are written."""

import operator
import re

import numpy as np

from tests.emulator.assembly import EXEC, EXEC_LO, Operand, float_bits
from tests.emulator.vector import COMPARISONS, to_u32


def signed(value, bits=32):
    top = 1 << bits >> 1
    return (value & (1 << bits) - 1 ^ top) - top


def _as_float(bits):
    return np.uint32(bits).view(np.float32)


def _field(value, where, bits=32):
    return value >> (where & bits - 1) & (1 << (where >> 16 & 127)) - 1


# How SCC follows from a result that has not been cut yet.


def _nonzero(result, bits):
    return result & (1 << bits) - 1 != 0


def _carry(result, bits):
    return result >> bits != 0


def _overflow(result, bits):
    return result != signed(result, bits)


_LOGIC = {
    "not": operator.invert,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    "and_not1": lambda a, b: a & ~b,
    "or_not1": lambda a, b: a | ~b,
}
# The function of the sources, and the rule for SCC. With None, SCC stays as it is.
_OPERATIONS = {
    **{f"{name}_b{bits}": (f, _nonzero) for name, f in _LOGIC.items() for bits in (32, 64)},
    "mov_b32": (lambda a: a, None),
    "mov_b64": (lambda a: a, None),
    "mov_i32": (lambda a: a, None),  # From s_movk_i32.
    "abs_i32": (abs, _nonzero),
    "add_i32": (operator.add, _overflow),
    "sub_i32": (operator.sub, _overflow),
    "add_u32": (operator.add, _carry),
    "sub_u32": (operator.sub, _carry),
    "add_nc_u64": (operator.add, None),
    "sub_nc_u64": (operator.sub, None),
    "mul_i32": (operator.mul, None),
    "mul_u64": (operator.mul, None),
    "mul_hi_i32": (lambda a, b: a * b >> 32, None),
    "mul_hi_u32": (lambda a, b: a * b >> 32, None),
    "lshl_b32": (lambda a, n: a << (n & 31), _nonzero),
    "lshl_b64": (lambda a, n: a << (n & 63), _nonzero),
    "lshr_b32": (lambda a, n: a >> (n & 31), _nonzero),
    "lshr_b64": (lambda a, n: a >> (n & 63), _nonzero),
    "ashr_i32": (lambda a, n: a >> (n & 31), _nonzero),
    "ashr_i64": (lambda a, n: a >> (n & 63), _nonzero),
    **{f"lshl{n}_add_u32": (lambda a, b, n=n: (a << n) + b, _carry) for n in (1, 2, 3, 4)},
    "bfe_u32": (_field, _nonzero),
    "bfe_i32": (lambda a, where: signed(_field(a, where), where >> 16 & 127), _nonzero),
    "bfe_i64": (lambda a, where: signed(_field(a, where, 64), where >> 16 & 127), _nonzero),
    "brev_b32": (lambda a: int(f"{a:032b}"[::-1], 2), None),
    "sext_i32_i8": (lambda a: signed(a, 8), None),
    "sext_i32_i16": (lambda a: signed(a, 16), None),
    "cvt_f32_u32": (float_bits, None),
    "cvt_u32_f32": (lambda a: int(to_u32(_as_float(a))), None),
    "mul_f32": (lambda a, b: float_bits(_as_float(a) * _as_float(b)), None),
}
# Those that read SCC, or do not set it by their result: (SCC, sources) gives (result, SCC).
_WITH_SCC = {
    "addc_u32": lambda scc, a, b: (a + b + scc, _carry(a + b + scc, 32)),
    "subb_u32": lambda scc, a, b: (a - b - scc, _carry(a - b - scc, 32)),
    **dict.fromkeys(("cselect_b32", "cselect_b64"), lambda scc, a, b: (a if scc else b, scc)),
    **dict.fromkeys(("min_i32", "min_u32"), lambda _, a, b: (min(a, b), a < b)),
    **dict.fromkeys(("max_i32", "max_u32"), lambda _, a, b: (max(a, b), a >= b)),
}
_TESTS = {
    **{
        f"cmp_{name}_{kind}": COMPARISONS[name]
        for name in ("eq", "lg", "lt", "le", "gt", "ge")
        for kind in ("i32", "u32", "u64")
    },
    **{
        f"cmp_{name}_f32": lambda a, b, test=test: test(_as_float(a), _as_float(b))
        for name, test in COMPARISONS.items()
    },
    "bitcmp0_b32": lambda a, n: not a >> (n & 31) & 1,
    "bitcmp1_b32": lambda a, n: a >> (n & 31) & 1,
}
_RDNA4_NAMES = {"add_co_ci_u32": "addc_u32", "sub_co_ci_u32": "subb_u32"}


def decode(instruction):
    name, operands = instruction.opcode.removeprefix("s_"), instruction.operands
    name = _RDNA4_NAMES.get(name, name).replace("_co_", "_")
    if match := re.fullmatch(r"(mov|add|mul|cmp)k(_.*)", name):  # With a 16-bit constant.
        name, (register, constant) = match[1] + match[2], operands
        if name.endswith("i32"):
            constant = Operand(value=signed(constant.value, 16))
        operands = [register] * (2 if match[1] in ("add", "mul") else 1) + [constant]
    if match := re.fullmatch(r"(\w+)_(save|wr)exec_b32", name):
        return _with_exec(_LOGIC[match[1]], match[2] == "save", *operands)
    bits = 64 if name.endswith("64") else 32
    is_signed = name.rpartition("_")[2].startswith("i")

    def read(wave, sources):
        values = (wave.read_scalar(source) for source in sources)
        return [signed(x, bits) if is_signed else x & (1 << bits) - 1 for x in values]

    def test(wave):
        wave.scc = int(_TESTS[name](*read(wave, operands)))

    if name in _TESTS:
        return test
    operation = _WITH_SCC.get(name) or _setting_scc(*_OPERATIONS[name], bits)

    def step(wave):
        result, scc = operation(wave.scc, *read(wave, operands[1:]))
        wave.write_scalar(operands[0], result)
        wave.scc = int(scc)

    return step


def _setting_scc(function, rule, bits):
    def operation(scc, *sources):
        result = function(*sources)
        return result, rule(result, bits) if rule else scc

    return operation


def _with_exec(function, saves_old, target, source):
    def step(wave):
        old = wave.sgprs[EXEC]
        wave.write_scalar(EXEC_LO, function(wave.read_scalar(source), old))
        wave.write_scalar(target, old if saves_old else wave.sgprs[EXEC])
        wave.scc = int(wave.sgprs[EXEC] != 0)

    return step
