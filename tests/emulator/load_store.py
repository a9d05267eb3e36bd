"""Memory instructions: how each forms its addresses, and which registers it fills or stores."""

import re

import numpy as np

from tests.emulator.fault import Fault
from tests.emulator.wave import LANES, MASK32, reader

OPCODE = re.compile(
    r"(?P<space>s|ds|buffer|global|scratch)_(?P<action>load|store)"
    r"(?P<pair>_2addr(_stride64)?)?(_d16(_hi)?)?_[bu](?P<bits>\d+)(_d16(_hi)?)?"
)
_CACHE_HINTS = ("th", "scope", "glc", "slc", "dlc")


def decode(instruction):
    opcode, operands, modifiers = instruction
    form = OPCODE.fullmatch(opcode)
    space, size, is_store = form["space"], int(form["bits"]) // 8, form["action"] == "store"
    for hint in _CACHE_HINTS:
        modifiers.pop(hint, None)
    if space == "s":
        return _scalar_load(*operands, modifiers.pop("offset", 0), size)

    # The data comes first, except in the stores that are not to a buffer.
    data_at = 1 if is_store and space != "buffer" else 0
    data, address = operands[data_at], operands[1 - data_at]
    data = data._replace(high=data.high or "_hi" in opcode)
    parts = [(data, modifiers.pop("offset", 0))]
    if form["pair"]:
        half = data._replace(count=size // 4)
        second = operands[2] if is_store else half._replace(first=half.first + half.count)
        unit = size * (64 if "stride64" in opcode else 1)
        parts = [(x, modifiers.pop(f"offset{i}", 0) * unit) for i, x in enumerate((half, second))]
    if space == "buffer" and bool(modifiers.pop("offen", False)) != (address.file == "v"):
        raise NotImplementedError
    read_address = reader(address, "i64" if address.count == 2 else "u32")
    locate, bases = _ADDRESSING[space], operands[2:]
    move = _store if is_store else _load_half if "d16" in opcode else _load
    # Nothing counts the other stores, since no register and no barrier of ours waits for them.
    counter = "ds" if space == "ds" else None if is_store else "load"
    awaited = 0 if is_store else data.registers

    def step(wave):
        start = read_address(wave).astype(np.int64)
        for registers, offset in parts:
            move(wave, registers, size, *locate(wave, start + offset, size, bases))
        if counter:
            wave.counters.issue(counter, awaited)

    return step


def _scalar_load(target, base, offset, immediate, size):
    def step(wave):
        address = (wave.read_scalar(base) + wave.read_scalar(offset) + immediate) & ~3
        (content,) = wave.memory.load(wave, np.array([address]), size)
        wave.sgprs[target.span] = content.view(np.uint32).tolist()
        wave.counters.issue("km", target.registers)

    return step


# Each of these gives the memory, the lanes' addresses in it, and the lanes that take part.


def _in_lds(wave, offsets, _size, _bases):
    return wave.lds, offsets & MASK32, wave.active


def _in_global(wave, offsets, _size, bases):
    return wave.memory, offsets + wave.read_scalar(bases[0]), wave.active


def _in_scratch(wave, offsets, size, bases):
    offsets, per_lane = offsets + wave.read_scalar(bases[0]), wave.scratch.size // 32
    if ((offsets < 0) | (offsets + size > per_lane))[wave.active].any():
        raise Fault("an access outside the lane's scratch")
    return wave.scratch, offsets + LANES * per_lane, wave.active


def _in_buffer(wave, offsets, size, bases):
    resource, scalar_offset = bases
    low, high, num_records, flags = wave.sgprs[resource.span]
    stride_and_swizzle, oob_select = high >> 16, flags >> 28 & 3
    if stride_and_swizzle or oob_select != 3:
        raise Fault("not a raw buffer")
    if (offsets[wave.active] > MASK32).any():
        raise Fault("a buffer offset that wraps")
    # This is how Triton masks: a lane past the end loads zeros and stores nothing.
    lanes = wave.active & (offsets + size <= num_records)
    return wave.memory, offsets + (high << 32 | low) + wave.read_scalar(scalar_offset), lanes


_ADDRESSING = {"ds": _in_lds, "global": _in_global, "scratch": _in_scratch, "buffer": _in_buffer}


def _store(wave, source, size, memory, addresses, lanes):
    if lanes.any():
        content = np.ascontiguousarray(wave.vgprs[source.span].T).view(np.uint8)
        skip = 2 * source.high
        memory.store(wave, addresses[lanes], content[lanes, skip : skip + size])


def _fetch(wave, width, size, memory, addresses, lanes):
    """`size` bytes for each lane, extended with zeros to `width`."""
    content = np.zeros((32, width), np.uint8)
    if lanes.any():
        content[lanes, :size] = memory.load(wave, addresses[lanes], size)
    return content


def _load(wave, target, *access):
    words = _fetch(wave, 4 * target.count, *access).view(np.uint32).T
    np.copyto(wave.vgprs[target.span], words, where=wave.active)


def _load_half(wave, target, *access):
    wave.write(target, _fetch(wave, 2, *access).view(np.uint16)[:, 0])
