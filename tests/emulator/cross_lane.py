"""Instructions that move values between a wave's lanes. A row is 16 lanes, and a bank is 4."""

import numpy as np

from tests.emulator.wave import LANES, MASK32, reader

_ROW_START, _PLACE = LANES & 16, LANES & 15


def dpp(modifiers):
    """A function that shuffles an instruction's first source, and says which lanes to write."""
    if "quad_perm" in modifiers:
        place = _PLACE & 12 | np.array(modifiers.pop("quad_perm"))[_PLACE & 3]
    elif "row_xmask" in modifiers:
        place = _PLACE ^ modifiers.pop("row_xmask")
    elif "row_shl" in modifiers:
        place = _PLACE + modifiers.pop("row_shl")
    else:
        place = _PLACE - modifiers.pop("row_shr")
    source, in_row = _ROW_START | place & 15, (place >= 0) & (place < 16)
    rows, banks = modifiers.pop("row_mask"), modifiers.pop("bank_mask")
    enabled = (rows >> (LANES // 16) & banks >> (_PLACE // 4) & 1).astype(bool)
    # A lane with no source reads zero under bound_ctrl, and otherwise is not written.
    bound_ctrl = bool(modifiers.pop("bound_ctrl", False))

    def shuffle(wave, values):
        valid = in_row & wave.active[source]
        shuffled = np.where(valid, values[source], values.dtype.type(0))
        return shuffled, wave.active & enabled & (valid | bound_ctrl)

    return shuffle


def _readfirstlane(instruction):
    target, source = instruction.operands
    read = reader(source, "b32")
    return lambda wave: wave.write_scalar(target, int(read(wave)[wave.active.argmax()]))


def _readlane(instruction):
    target, source, lane = instruction.operands
    read = reader(source, "b32")
    return lambda wave: wave.write_scalar(target, int(read(wave)[wave.read_scalar(lane) & 31]))


def _writelane(instruction):
    target, source, lane = instruction.operands
    read = reader(source, "b32")
    return lambda wave: wave.write(target, read(wave), wave.read_scalar(lane) & 31 == LANES)


def _permlane(instruction):
    opcode, (target, source, low, high), modifiers = instruction
    read = reader(source, "b32")
    row_start = _ROW_START ^ 16 if opcode == "v_permlanex16_b32" else _ROW_START
    fetch_inactive, bound_ctrl = map(bool, modifiers.pop("op_sel", (0, 0))[:2])

    def step(wave):
        selectors = np.where(_PLACE < 8, wave.read_scalar(low), wave.read_scalar(high)) & MASK32
        lanes = row_start | selectors >> 4 * (_PLACE & 7) & 15
        valid = wave.active[lanes] | fetch_inactive
        wave.write(target, read(wave)[lanes] * valid, wave.active & (valid | bound_ctrl))

    return step


def _bpermute(instruction):
    """It goes through the LDS's hardware and needs its wait, but touches none of its memory."""
    _, (target, address, source), modifiers = instruction
    addresses, read = reader(address, "u32"), reader(source, "b32")
    offset = modifiers.pop("offset", 0)

    def step(wave):
        wave.write(target, (read(wave) * wave.active)[(addresses(wave) + offset) // 4 & 31])
        wave.counters.issue("ds", target.registers)

    return step


DECODERS = {
    "v_readfirstlane_b32": _readfirstlane,
    "v_readlane_b32": _readlane,
    "v_writelane_b32": _writelane,
    "v_permlane16_b32": _permlane,
    "v_permlanex16_b32": _permlane,
    "ds_bpermute_b32": _bpermute,
}
