"""Turns on fused attention where torch calls it experimental, once a child has shown it works.

Without the variable those cards fall to the math kernel. With it, some builds crash or return
zeros, so the check cannot run inside the user's program.
"""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Sequence

from rocm_boost import installed, log, settings
from rocm_boost.hardware.architectures import DISPLAY_ONLY
from rocm_boost.hardware.devices import Device
from rocm_boost.patching.records import Patch, State, Variable, Verdict
from rocm_boost.tuning import conditions, results, store
from rocm_boost.tuning.results import STOCK, Key, Result, Stack, Timing, Way

_NAME = "aotriton"
VARIABLE = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"
_WAY = Way(_NAME)
_SECONDS = 60
_WRONG, _OUT_OF_MEMORY = 40, 41
_CHECK = f"""
import sys, torch
from rocm_boost.ops.self_check import fused_attention_works
try:
    sys.exit(0 if fused_attention_works(sys.argv[1]) else {_WRONG})
except torch.cuda.OutOfMemoryError:
    sys.exit({_OUT_OF_MEMORY})
"""

_EXPERIMENTAL = {
    (0, 10): "1101 1150 1151 1200",
    (0, 11, 0): "1100 1101 1102 1150 1151 1200",
    (0, 11, 1): "1101 1102 1103 1150 1151 1200",
    (0, 11, 2): "1101 1102 1103 1150 1151 1152 1153 1200",
    (0, 12): "1101 1102 1103 1150 1152 1153 1200",
    (0, 13): "1101 1102 1103 1150 1152 1153 1200",
}


def is_experimental(arch: str | None, version: tuple[int, ...]) -> bool:
    """Whether this AOTriton holds the card back. One that we do not know might."""
    listed = _EXPERIMENTAL.get(version) or _EXPERIMENTAL.get(version[:2])
    return arch is not None and (listed is None or arch.removeprefix("gfx") in listed.split())


def _harm(arch: str | None, version: tuple[int, ...]) -> str | None:
    if arch == "gfx1100" and version == (0, 11, 0):
        return "AOTriton 0.11.0 gives NaN on gfx1100"
    if arch == "gfx1151":
        return "on gfx1151 it exposes a NaN at head dim 72 that a check can miss"
    return None


def _key(gpu: Device) -> Key:
    version = ".".join(map(str, installed.aotriton_version() or ())) or "unknown"
    return Key(Stack.of(gpu, "torch"), "torch", "fused attention", f"AOTriton {version}")


def _held_back(gpus: Sequence[Device]) -> list[Device]:
    version = installed.aotriton_version() or ()
    return [g for g in gpus if g.arch not in DISPLAY_ONLY and is_experimental(g.arch, version)]


def _predict(gpus: Sequence[Device]) -> Verdict:
    version = installed.aotriton_version()
    cards = _held_back(gpus)
    for card in cards:
        if harm := _harm(card.arch, version or ()):
            return Verdict(State.OFF, harm)
    if _NAME in settings.current.enabled:
        return Verdict(State.ON, "ROCM_BOOST_ENABLE names it")
    if not gpus:
        return Verdict(State.OFF, "no AMD GPU")
    if version is None:
        return Verdict(State.OFF, "this torch has no AOTriton")
    if any(gpu.error for gpu in gpus):
        return Verdict(State.OFF, "torch cannot describe one of the GPUs")
    if not cards:
        return Verdict(State.OFF, "torch needs no opt-in for this GPU")
    found = [store.current().get(_key(card)) for card in cards]
    for card, result in zip(cards, found, strict=True):
        if result and result.choice != _WAY:
            return Verdict(State.OFF, f"fused attention failed its check on {card.arch}")
    if all(found):
        return Verdict(State.ON, "fused attention passed its check on this machine")
    if all(card.is_gpu and conditions.are_on(card) for card in cards):
        return Verdict(State.TRIAL, "a child process checks it when the GPU starts")
    return Verdict(State.OFF, "not checked on this machine, and no trial runs here")


def _measure(gpus: Sequence[Device]) -> None:
    kept = store.current()
    for card in _held_back(gpus):
        with conditions.sole_use(card) as alone:
            kept.refresh()
            if not alone or kept.get(_key(card)) or not conditions.time_is_left():
                continue
            start = conditions.clock()
            outcome = _check(card)
            seconds = round(conditions.clock() - start, 3)
            conditions.spend(seconds)
            works = outcome == results.UNTIMED
            (log.warning if seconds > 1 else log.info)(
                "spent %.1f s, once, checking torch's experimental attention on %s: %s",
                *(seconds, card.arch, "it works" if works else "leaving it off"),
            )
            if outcome != results.SKIPPED:
                timings = (Timing(_WAY, outcome),)
                kept.put(Result(_key(card), _WAY if works else STOCK, timings, seconds=seconds))


def _check(card: Device) -> str:
    # A frozen or embedded program's executable is not Python, and would start the program again.
    if getattr(sys, "frozen", False) or "python" not in os.path.basename(sys.executable).lower():
        return results.SKIPPED
    environ = {
        **os.environ,
        VARIABLE: "1",
        "ROCM_BOOST_DISABLE": "all",
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),  # The same torch as ours.
    }
    try:
        child = subprocess.run(
            [sys.executable, "-c", _CHECK, f"cuda:{card.index}"],
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=float(settings.current.set_for(_NAME).get("seconds", _SECONDS)),
            check=False,
        )
    except subprocess.TimeoutExpired:
        return results.FAILED
    log.debug("the check on %s said: %r", card.arch, child.stderr[-500:])
    outcomes = {0: results.UNTIMED, _WRONG: results.WRONG, _OUT_OF_MEMORY: results.SKIPPED}
    return outcomes.get(child.returncode, results.FAILED)


PATCH = Patch(
    _NAME,
    "Turns on torch's experimental fused attention",
    variable=Variable(VARIABLE, "1", _predict, _measure),
    parameters=(settings.Parameter("seconds", "time limit of the check", 1, fractional=True),),
)
