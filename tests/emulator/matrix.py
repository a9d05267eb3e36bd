"""WMMA: D = A @ B + C on 16x16 matrices that are spread over a wave's lanes."""

import numpy as np

from tests.emulator.assembly import EXEC
from tests.emulator.fault import Fault
from tests.emulator.wave import MASK32

_WIDEN = {
    "v_wmma_f32_16x16x16_f16": lambda bits: bits.view(np.float16),
    "v_wmma_f32_16x16x16_bf16": lambda bits: (bits.astype(np.uint32) << 16).view(np.float32),
}


def decode(instruction, rdna4):
    widen, (d, a, b, c) = _WIDEN[instruction.opcode], instruction.operands

    def factor(wave, operand):
        """A as [row, k], or B as [column, k]. Lanes i and i + 16 hold that row or column."""
        bits = np.ascontiguousarray(wave.vgprs[operand.span].T).view(np.uint16)
        if rdna4:  # Each has half of k. The order of k is alike in A and B, so it cancels.
            bits = np.concatenate([bits[:16], bits[16:]], axis=1)
        elif bits[:16].tobytes() != bits[16:].tobytes():
            raise Fault("the two halves of a matrix operand differ")
        return widen(bits[:16]).astype(np.float64)

    def step(wave):
        if wave.sgprs[EXEC] != MASK32:
            raise Fault("a matrix instruction with inactive lanes")
        product = factor(wave, a) @ factor(wave, b).T
        # Register r holds rows r and r + 8 on RDNA 4, but rows 2r and 2r + 1 on RDNA 3.
        if rdna4:
            product = product.reshape(2, 8, 16).transpose(1, 0, 2)
        addend = wave.vgprs[c.span] if c.file else np.uint32(c.bits)
        total = product.reshape(8, 32) + addend.view(np.float32)
        wave.vgprs[d.span] = total.astype(np.float32).view(np.uint32)

    return step
