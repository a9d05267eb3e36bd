"""A wave's state, and how operands are read from it and written to it."""

import numpy as np

from tests.emulator.assembly import EXEC, NULL, SGPRS, VGPRS

LANES = np.arange(32)
MASK32 = 2**32 - 1
POISON = 0x7FC17FC1
"""What a register holds until it is written: a NaN in float32, float16 and bfloat16."""

# By the suffixes of the opcodes. A 24-bit source is read whole, and its instruction cuts it.
TYPES = {
    **dict.fromkeys(("b16", "u16"), np.dtype(np.uint16)),
    **dict.fromkeys(("b32", "u32", "u24"), np.dtype(np.uint32)),
    **dict.fromkeys(("b64", "u64"), np.dtype(np.uint64)),
    **dict.fromkeys(("i32", "i24"), np.dtype(np.int32)),
    "i16": np.dtype(np.int16),
    "i64": np.dtype(np.int64),
    "f16": np.dtype(np.float16),
    "f32": np.dtype(np.float32),
}


def lanes_of(mask):
    return (mask >> LANES & 1).astype(bool)


def mask_of(lanes):
    return int.from_bytes(np.packbits(lanes, bitorder="little").tobytes(), "little")


class Counters:
    """The memory instructions in flight, in RDNA 4's three counters: "load", "ds" and "km".

    The emulator completes each at once. These say which results a GPU might not have yet.
    """

    _CAPACITY = 63  # A wave stalls rather than overflow a counter, so older ones have finished.

    def __init__(self):
        self._queues = {"load": [], "ds": [], "km": []}
        self.awaited = 0
        """The registers that those instructions will write, as in `Operand.registers`."""

    def issue(self, counter, registers):
        self._queues[counter].append(registers)
        self.awaited |= registers

    def wait(self, limits):
        self.awaited = 0
        for counter, queue in self._queues.items():
            if counter != "km":
                del queue[: max(len(queue) - limits.get(counter, self._CAPACITY), 0)]
            elif limits.get(counter) == 0:  # Scalar loads return in any order.
                queue.clear()
            for registers in queue:
                self.awaited |= registers

    @property
    def storing_to_lds(self):
        return 0 in self._queues["ds"]  # A store is the entry that writes no register.


class Wave:
    def __init__(self, index, memory, lds, scratch):
        self.index, self.memory, self.lds, self.scratch = index, memory, lds, scratch
        self.sgprs = [POISON] * SGPRS
        self.sgprs[NULL], self.sgprs[EXEC], self.sgprs[EXEC + 1] = 0, MASK32, 0
        self.vgprs = np.full((VGPRS, 32), POISON, np.uint32)
        self.active = lanes_of(MASK32)
        """EXEC, as one flag for each lane."""
        self.scc = self.pc = self.executed = 0
        self.counters = Counters()
        self.signalled = self.stopped = self.ended = False

    def read_scalar(self, operand):
        if operand.file is None:
            return operand.bits
        low = self.sgprs[operand.first]
        return low | self.sgprs[operand.first + 1] << 32 if operand.count > 1 else low

    def write_scalar(self, operand, value):
        if operand.first == NULL:
            return
        for word in range(operand.count):
            self.sgprs[operand.first + word] = value >> 32 * word & MASK32
        if operand.first == EXEC:
            self.active = lanes_of(self.sgprs[EXEC])

    def write(self, operand, values, lanes=None):
        """Write one value for each lane: by default, for each active lane."""
        if values.itemsize == 2:  # The other half stays as it is.
            old, new = self.vgprs[operand.first], values.view(np.uint16).astype(np.uint32)
            words = old & 0xFFFF | new << 16 if operand.high else old & 0xFFFF0000 | new
        elif operand.count == 2:
            words = values.view(np.uint32).reshape(32, 2).T
        else:
            words = values.view(np.uint32)
        if lanes is None and self.sgprs[EXEC] == MASK32:
            self.vgprs[operand.span] = words
        else:
            np.copyto(
                self.vgprs[operand.span], words, where=self.active if lanes is None else lanes
            )


def reader(operand, kind):
    """A function from a wave to the operand's value in each lane. `kind` is in TYPES, or "mask".

    For speed, all that does not depend on the wave is decided here, once.
    """
    if kind == "mask":
        return lambda wave: lanes_of(wave.read_scalar(operand) & MASK32)
    dtype = TYPES[kind]
    read = _bits_reader(operand, dtype.itemsize)
    if not (operand.abs or operand.neg):
        return lambda wave: read(wave).view(dtype)
    sign = 1 << (8 * dtype.itemsize - 1)
    keep, flip = (sign - 1 if operand.abs else 2 * sign - 1), (sign if operand.neg else 0)
    return lambda wave: (read(wave) & keep ^ flip).view(dtype)


def _bits_reader(operand, size):
    first, unsigned = operand.first, np.dtype(f"u{size}")
    shift, mask = 16 * operand.high, 2 ** (8 * size) - 1
    if operand.file is None:
        if isinstance(operand.value, float):  # An inline constant takes the instruction's width.
            constant = np.full(32, operand.value, f"f{size}").view(unsigned)
        else:
            constant = np.full(32, operand.value >> shift & mask, unsigned)
        return lambda _: constant
    if operand.file == "s":
        return lambda wave: np.full(32, wave.read_scalar(operand) >> shift & mask, unsigned)
    if size == 8:
        return lambda wave: wave.vgprs[first + 1].astype(unsigned) << 32 | wave.vgprs[first]
    if size == 2:
        return lambda wave: (wave.vgprs[first] >> shift).astype(unsigned)
    return lambda wave: wave.vgprs[first]
