"""Parses LLVM's assembly text. It knows the syntax, and nothing of what an instruction does."""

import re
import struct
from typing import NamedTuple

from tests.emulator.fault import Fault

# Special registers have the numbers that they have in the instruction encoding.
VCC, TTMP, NULL, EXEC = 106, 108, 124, 126
SGPRS, VGPRS = 128, 256
_SPECIAL = {"vcc_lo": VCC, "vcc_hi": 107, "null": NULL, "m0": 125, "exec_lo": EXEC, "exec_hi": 127}

_REGISTER = re.compile(r"(v|s|ttmp)(?:(\d+)(?:\.([lh]))?|\[(\d+):(\d+)\])")
_MODIFIER = re.compile(r"(offen|clamp|[gsd]lc)|([a-z_]+\d?):(.*)")
_WORD = re.compile(r"(?:\[[^\]]*\]|[^\s,])+")  # A comma inside brackets separates nothing.


class Operand(NamedTuple):
    """A range of registers or a constant."""

    file: str | None = None
    """Either "v" or "s", or None for a constant."""
    first: int = 0
    count: int = 1
    high: bool = False
    """Whether a 16-bit access means the upper half."""
    value: int | float = 0
    neg: bool = False
    abs: bool = False

    @property
    def span(self):
        return slice(self.first, self.first + self.count)

    @property
    def bits(self):
        """A constant as a 32-bit instruction sees it."""
        return float_bits(self.value) if isinstance(self.value, float) else self.value

    @property
    def registers(self):
        """One bit for each register, the SGPRs first."""
        if self.file is None:
            return 0
        return ((1 << self.count) - 1) << (self.first + (SGPRS if self.file == "v" else 0))


VCC_LO, EXEC_LO = Operand("s", VCC), Operand("s", EXEC)


class Instruction(NamedTuple):
    opcode: str
    operands: list[Operand]
    modifiers: dict
    """A decoder pops those that it implements, so that any other is noticed."""


class Listing:
    """One kernel's lines of code, its labels and its descriptor."""

    def __init__(self, text):
        target = re.search(r"\.amdgcn_target .*-(gfx\w+)", text)[1]
        code, _, descriptor = text.partition(".amdhsa_kernel")
        fields = re.findall(r"\.amdhsa_(\w+) (\d+)", descriptor)
        self.descriptor = {name: int(value) for name, value in fields}
        if not re.fullmatch(r"gfx1(10|15|20)\d", target) or not self.descriptor["wavefront_size32"]:
            raise Fault(f"not wave32 code for RDNA 3, 3.5 or 4: {target}")
        self.rdna4 = target.startswith("gfx12")
        self.lines, self.labels = [], {}
        for commented in code.splitlines():
            line = commented.partition(";")[0].strip()
            if line.endswith(":"):
                self.labels[line[:-1]] = len(self.lines)
            elif line and not line.startswith("."):
                self.lines.append(line)


def float_bits(value):
    return struct.unpack("I", struct.pack("f", value))[0]


def parse_instruction(text):
    opcode, _, rest = text.partition(" ")
    operands, modifiers = [], {}
    for word in _WORD.findall(rest):
        if match := _MODIFIER.fullmatch(word):
            flag, name, value = match.groups()
            modifiers[flag or name] = _parse_modifier(value or "1")
        else:
            operands.append(parse_operand(word))
    # The encoding changes no meaning, and RDNA 4's max_num is RDNA 3's max.
    opcode = re.sub(r"(_e32|_e64)?(_dpp)?$", "", opcode, count=1).replace("_num_", "_")
    return Instruction(opcode, operands, modifiers)


def _parse_modifier(value):
    if value.startswith("["):
        return [int(item) for item in value[1:-1].split(",")]
    return value if value[0].isalpha() else int(value, 0)


def parse_operand(text):
    if match := re.fullmatch(r"-([|vst].*)|neg\((.*)\)", text):
        return parse_operand(match[1] or match[2])._replace(neg=True)
    if text.startswith("|"):
        return parse_operand(text[1:-1])._replace(abs=True)
    if match := _REGISTER.fullmatch(text):
        file, only, half, first, last = match.groups()
        first, last = int(only or first), int(only or last)
        number = first + (TTMP if file == "ttmp" else 0)
        return Operand("v" if file == "v" else "s", number, last - first + 1, high=half == "h")
    if text in _SPECIAL:
        return Operand("s", _SPECIAL[text])
    if text == "vcc":
        return Operand("s", VCC, 2)
    if text == "off":  # A part of an address that is left out.
        return Operand()
    return Operand(value=float(text) if "." in text else int(text, 0))
