"""Decodes a kernel and runs its workgroups, one wave at a time from barrier to barrier."""

import functools
import operator
from collections import Counter

import numpy as np

from tests.emulator import control, cross_lane, load_store, matrix, scalar, vector
from tests.emulator.assembly import TTMP, Listing, parse_instruction
from tests.emulator.fault import Fault
from tests.emulator.memory import LDS, GlobalMemory, Scratch
from tests.emulator.wave import LANES, Wave

KERNARG_ADDRESS = 4096
PATIENCE = 200_000
"""A wave that executes more instructions than this is taken to be in an endless loop."""


class Kernel:
    def __init__(self, assembly):
        self.listing = Listing(assembly)
        decoded = {line: self._decode(line) for line in dict.fromkeys(self.listing.lines)}
        self._code = [decoded[line] for line in self.listing.lines]

    def run(self, workgroups, waves, lds_size, arguments, regions):
        """Returns how often each opcode was executed, by all waves together.

        `arguments` are the packed bytes, and `regions` those of `GlobalMemory`. The descriptor
        leaves out the `lds_size` that Triton asks for at the launch.
        """
        # The compiler widens loads of arguments, since their segment is aligned and padded.
        kernarg = np.frombuffer(arguments + bytes(-len(arguments) % 64), np.uint8)
        memory = GlobalMemory([(KERNARG_ADDRESS, kernarg), *regions])
        visits = [0] * len(self._code)
        for workgroup in range(workgroups):
            lds = LDS(lds_size + self.listing.descriptor["group_segment_fixed_size"])
            running = [self._start(workgroup, index, memory, lds) for index in range(waves)]
            while running:
                for wave in running:
                    self._advance(workgroup, wave, visits)
                running = [wave for wave in running if not wave.ended]
                lds.barrier()
        executed = Counter()
        for line, count in zip(self.listing.lines, visits, strict=True):
            executed[line.partition(" ")[0]] += count
        return executed

    def _start(self, workgroup, index, memory, lds):
        """A wave with the registers that the hardware sets up."""
        descriptor = self.listing.descriptor
        wave = Wave(index, memory, lds, Scratch(32 * descriptor["private_segment_fixed_size"]))
        wave.vgprs[0] = 32 * index + LANES
        # The pointers that come before the arguments' stay poisoned: nothing is behind them.
        first = 2 * (descriptor["user_sgpr_dispatch_ptr"] + descriptor["user_sgpr_queue_ptr"])
        wave.sgprs[first : first + 2] = KERNARG_ADDRESS, 0
        if self.listing.rdna4:  # The workgroup's y and z, the wave's number, the workgroup's x.
            wave.sgprs[TTMP + 7 : TTMP + 10] = 0, index << 25, workgroup
        else:
            wave.sgprs[descriptor["user_sgpr_count"]] = workgroup
        return wave

    @np.errstate(all="ignore")  # Lanes overflow and meet NaNs, as they do on a GPU.
    def _advance(self, workgroup, wave, visits):
        wave.stopped = False
        try:
            while not wave.stopped:
                pc = wave.pc
                step, needed = self._code[pc]
                if needed & wave.counters.awaited:
                    raise Fault("a register used before the wait for its load")
                if wave.executed == PATIENCE:
                    raise Fault("an endless loop")
                visits[pc] += 1
                wave.executed += 1
                wave.pc += 1
                step(wave)
        except Fault as fault:
            place = f"workgroup {workgroup}, wave {wave.index}, instruction {pc}"
            raise Fault(f"{fault}: `{self.listing.lines[pc]}` in {place}") from None

    def _decode(self, line):
        """The function that executes the line on a wave, and the registers that must be ready."""
        try:
            if step := control.decode(line, self.listing.labels):
                return step, 0
            halves = [parse_instruction(half) for half in line.split(" :: ")]
            step = vector.decode_dual(halves) if halves[1:] else self._decode_single(halves[0])
        except (KeyError, ValueError, NotImplementedError) as error:
            raise Fault(f"an unknown opcode or form: `{line}`") from error
        if any(half.modifiers for half in halves):
            raise Fault(f"an unknown modifier: `{line}`")
        operands = [operand for half in halves for operand in half.operands]
        if "_load_" in line:  # Two loads may be in flight to one register, as to its two halves.
            del operands[0]
        return step, functools.reduce(operator.or_, (x.registers for x in operands), 0)

    def _decode_single(self, instruction):
        opcode = instruction.opcode
        if load_store.OPCODE.fullmatch(opcode):
            return load_store.decode(instruction)
        if opcode in cross_lane.DECODERS:
            return cross_lane.DECODERS[opcode](instruction)
        if opcode.startswith("v_wmma"):
            return matrix.decode(instruction, self.listing.rdna4)
        return (scalar if opcode.startswith("s_") else vector).decode(instruction)
