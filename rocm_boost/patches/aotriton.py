"""Turns on fused attention where torch calls it experimental, once a child has shown it works.

Without the variable those cards fall to the math kernel. With it, some builds crash or return
zeros, so the check cannot run inside the user's program.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence

from rocm_boost import installed, log, settings
from rocm_boost.dispatch.patch import Patch, Variable
from rocm_boost.dispatch.site import VARIABLES_SITE
from rocm_boost.hardware import child
from rocm_boost.hardware.architectures import DISPLAY_ONLY
from rocm_boost.hardware.devices import Device
from rocm_boost.state import process
from rocm_boost.tuning import conditions, crashes, results, store, timer
from rocm_boost.tuning.results import STOCK, Candidate, Key, Result, Stack, Timing
from rocm_boost.verdicts import State, Verdict

_NAME = "aotriton"
VARIABLE = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"
_CANDIDATE = Candidate(_NAME)
_SECONDS = 60
_CHECK = "rocm_boost.ops.self_check:answer_for_fused_attention"
_CHECKED = "head dims 64 to 512"
"""Stored with each answer. Change it when the check grows, so that cards are checked again."""

_EXPERIMENTAL = {
    (0, 10): "1101 1150 1151 1200",
    (0, 11, 0): "1100 1101 1102 1150 1151 1200",
    (0, 11, 1): "1101 1102 1103 1150 1151 1200",
    (0, 11, 2): "1101 1102 1103 1150 1151 1152 1153 1200",
    (0, 12): "1101 1102 1103 1150 1152 1153 1200",
    (0, 13): "1101 1102 1103 1150 1152 1153 1200",
    (0, 14): "1101 1102 1103 1150 1152 1153 1200",
}


def is_experimental(arch: str | None, version: tuple[int, ...]) -> bool:
    """Whether this AOTriton holds the card back. One that we do not know might."""
    listed = _EXPERIMENTAL.get(version) or _EXPERIMENTAL.get(version[:2])
    return arch is not None and (listed is None or arch.removeprefix("gfx") in listed.split())


def is_broken(arch: str | None, version: tuple[int, ...] | None) -> bool:
    """Whether the variable is known to give NaN on this card, whatever the call."""
    return arch == "gfx1100" and version == (0, 11, 0)


def _harm(arch: str | None, version: tuple[int, ...] | None) -> str | None:
    if is_broken(arch, version):
        return "AOTriton 0.11.0 gives NaN on gfx1100"
    if arch == "gfx1151":
        return "on gfx1151 it exposes a NaN that a check can miss"
    return None


def _key(gpu: Device) -> Key:
    version = ".".join(map(str, installed.aotriton_version() or ())) or "unknown"
    return Key(
        Stack.of(gpu, installed.releases("torch")),
        VARIABLES_SITE,
        "fused attention",
        f"AOTriton {version}",
    )


def _scope() -> str:
    return f"{_CHECKED}, kernel images {installed.aotriton_images()}"


def _answer(card: Device, *, retry: bool) -> Candidate | None:
    """The stored answer, if it still holds. With `retry`, a no does not."""
    result = store.current().get(_key(card))
    if result is None:
        return None
    if any(timing.outcome == results.CRASHED for timing in result.timings):
        return STOCK  # That check took the machine down, so only `tune --reset` repeats it.
    is_open = result.example != _scope() or (retry and result.choice == STOCK)
    return None if is_open else result.choice


def _held_back(gpus: Sequence[Device]) -> list[Device]:
    version = installed.aotriton_version() or ()
    return [g for g in gpus if g.arch not in DISPLAY_ONLY and is_experimental(g.arch, version)]


def _predict(gpus: Sequence[Device]) -> Verdict:
    version, cards = installed.aotriton_version(), _held_back(gpus)
    is_enabled = _NAME in process.settings.enabled
    if not is_enabled and (version is None or not gpus):
        return Verdict(State.OFF, "this torch has no AOTriton" if gpus else "no AMD GPU")
    # The variable reaches every card, so one that it would harm, or that is unknown, rules it out.
    if any(gpu.error for gpu in gpus):
        return Verdict(State.OFF, "torch cannot describe one of the GPUs")
    for card in cards:
        if harm := _harm(card.arch, version):
            return Verdict(State.OFF, harm)
    if is_enabled:
        return Verdict(State.ON, "ROCM_BOOST_ENABLE names it")
    if not cards:
        return Verdict(State.OFF, "this GPU needs no opt-in")
    return _from_results(cards, retry=process.settings.tuning)


def _from_results(cards: Sequence[Device], *, retry: bool) -> Verdict:
    unchecked = []
    for card in cards:
        answer = _answer(card, retry=retry)
        if answer is None:
            unchecked.append(card)
        elif answer != _CANDIDATE:
            return Verdict(State.OFF, f"fused attention failed its check on {card.arch}")
    if not unchecked:
        return Verdict(State.ON, "fused attention passed its check on this machine")
    if all(card.is_gpu and conditions.are_on(card) for card in unchecked):
        return Verdict(State.TRIAL, "checked once, when the GPU starts")
    return Verdict(State.OFF, "not checked on this machine, and no trial runs here")


def _measure(gpus: Sequence[Device]) -> Verdict:
    kept, cards = store.current(), _held_back(gpus)
    for card in cards:
        with conditions.sole_use(card) as alone:
            kept.refresh()
            before = kept.get(_key(card)) or Result(_key(card))
            if not alone or _answer(card, retry=process.settings.tuning):
                continue
            if (noted := crashes.with_crash_noted(before)).dropped.keys() > before.dropped.keys():
                # That check took its parent or the machine down.
                kept.put(dataclasses.replace(noted, choice=STOCK))
            elif conditions.time_is_left():
                _check_on_record(card, before.key)
    return _from_results(cards, retry=False)


def _check_on_record(card: Device, key: Key) -> None:
    kept, start, outcome = store.current(), timer.clock(), results.SKIPPED
    kept.put(Result(key))
    try:
        with crashes.watched(key) as witness:
            witness.note(_CANDIDATE, is_first_run=True)
            outcome, finding = _check(card)
            if outcome == results.FAILED and witness.was_signalled:
                outcome, finding = results.SKIPPED, "a signal ended it"
    finally:  # Ctrl-C is no verdict on the card.
        seconds = round(timer.clock() - start, 3)
        conditions.spend(seconds)
        choice = {results.UNTIMED: _CANDIDATE, results.SKIPPED: None}.get(outcome, STOCK)
        kept.put(Result(key, choice, (Timing(_CANDIDATE, outcome),), _scope(), seconds=seconds))
    (log.warning if seconds > 1 else log.info)(
        "spent %.1f s%s checking torch's experimental attention on %s: %s",
        *(seconds, ", once," if choice else "", card.arch, finding),
    )


def _check(card: Device) -> tuple[str, str]:
    """The outcome to store, and the same in words."""
    seconds = float(process.settings.set_for(_NAME).get("seconds", _SECONDS))
    answers = child.answers(_CHECK, [f"cuda:{card.index}"], seconds, {VARIABLE: "1"})
    try:
        with contextlib.closing(answers):
            works = next(answers)
    except child.NoChild as error:
        return results.SKIPPED, str(error)
    except child.ChildFailed as error:
        return results.FAILED, f"it {error}, so it stays off"
    if works is None:
        return results.SKIPPED, "the GPU's memory is full"
    if works:
        return results.UNTIMED, "it works"
    return results.WRONG, "it is missing or wrong, so it stays off"


PATCH = Patch(
    _NAME,
    "Turns on torch's experimental fused attention",
    variable=Variable(VARIABLE, "1", _predict, _measure),
    parameters=(settings.Parameter("seconds", "time limit of the check", 1, fractional=True),),
)
