"""Program flow: branches, waits and barriers, and the hints that change no result."""

import re

from tests.emulator.assembly import EXEC, VCC
from tests.emulator.fault import Fault

# These serve timing, pipeline hazards, caches and the order of global stores. None is modelled.
_NO_EFFECT = {
    *("s_nop", "v_nop", "s_clause", "s_delay_alu", "s_wait_alu", "s_waitcnt_depctr"),
    *("s_setprio", "s_set_inst_prefetch_distance", "s_sendmsg"),
    *("s_waitcnt_vscnt", "s_wait_storecnt"),
    *("buffer_gl0_inv", "buffer_gl1_inv", "global_inv", "global_wb"),
}
_BRANCHES = {
    "s_branch": lambda _: True,
    "s_cbranch_scc0": lambda wave: not wave.scc,
    "s_cbranch_scc1": lambda wave: wave.scc,
    "s_cbranch_vccz": lambda wave: not wave.sgprs[VCC],
    "s_cbranch_vccnz": lambda wave: wave.sgprs[VCC],
    "s_cbranch_execz": lambda wave: not wave.sgprs[EXEC],
    "s_cbranch_execnz": lambda wave: wave.sgprs[EXEC],
}
_RDNA3_COUNTERS = {"vmcnt": ("load",), "lgkmcnt": ("ds", "km"), "expcnt": ()}


def _end(wave):
    wave.stopped = wave.ended = True


def _barrier_signal(wave):
    if wave.counters.storing_to_lds:
        raise Fault("a barrier before the wait for a store to shared memory")
    wave.signalled = True


def _barrier_wait(wave):
    if not wave.signalled:
        raise Fault("a wait for a barrier that this wave has not signalled")
    wave.signalled, wave.stopped = False, True


def _barrier(wave):
    _barrier_signal(wave)
    _barrier_wait(wave)


_STEPS = {
    "s_endpgm": _end,
    "s_barrier": _barrier,
    "s_barrier_signal": _barrier_signal,
    "s_barrier_wait": _barrier_wait,
    **dict.fromkeys(_NO_EFFECT, lambda _: None),
}


def decode(line, labels):
    """The line's step, or None for another kind. These operands have a syntax of their own."""
    opcode, _, rest = line.partition(" ")
    if opcode in _BRANCHES:
        return _branch(_BRANCHES[opcode], labels[rest])
    if limits := _wait_limits(opcode, rest):
        return lambda wave: wave.counters.wait(limits)
    return _STEPS.get(opcode.removesuffix("_e32"))


def _branch(is_taken, target):
    def step(wave):
        if is_taken(wave):
            wave.pc = target

    return step


def _wait_limits(opcode, rest):
    """How many instructions of each counter may stay in flight."""
    if opcode == "s_waitcnt":
        fields = re.findall(r"(\w+)\((\d+)\)", rest)
        return {counter: int(n) for name, n in fields for counter in _RDNA3_COUNTERS[name]}
    if match := re.fullmatch(r"s_wait_(load|ds|km)cnt", opcode):
        return {match[1]: int(rest, 0)}
    if match := re.fullmatch(r"s_wait_(load|store)cnt_dscnt", opcode):
        return {match[1]: int(rest, 0) >> 8, "ds": int(rest, 0) & 63}
    return None
