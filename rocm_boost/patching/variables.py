"""Patches that set an environment variable for the whole process."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence

from rocm_boost import log, settings
from rocm_boost.hardware import devices
from rocm_boost.hardware.devices import Device
from rocm_boost.patching import ledger
from rocm_boost.patching.records import Patch, State, Variable, Verdict

_set_by_us: set[str] = set()
_waiting: set[str] = set()


def predict(variable: Variable, gpus: Sequence[Device]) -> Verdict:
    # Empty counts as unset: it is what `NAME=` leaves, and no library accepts it.
    if (value := os.environ.get(variable.name)) and variable.name not in _set_by_us:
        return Verdict(State.OFF, f"{variable.name}={value} is already set, and that wins")
    return variable.predict(gpus)


def apply(patch: Patch) -> None:
    """Decide now if the hardware does not matter, and otherwise when torch starts the GPU."""
    chosen = settings.current
    if patch.variable is None or patch.name in ledger.variables:
        return
    if chosen.arch or (patch.name in chosen.enabled and patch.variable.measure is None):
        _decide(patch, patch.variable, [devices.get(devices.CPU)])
    elif patch.name not in _waiting:
        _waiting.add(patch.name)
        devices.when_started(functools.partial(_decide, patch, patch.variable))


def _decide(patch: Patch, variable: Variable, gpus: Sequence[Device]) -> None:
    _waiting.discard(patch.name)
    if patch.name in settings.current.disabled:
        return
    try:
        verdict = predict(variable, gpus)
        if verdict.state is State.TRIAL and variable.measure:
            variable.measure(gpus)
            verdict = predict(variable, gpus)
        if verdict.state is State.ON:
            os.environ[variable.name] = variable.value
            _set_by_us.add(variable.name)
            log.info_once(patch.name, "%s took effect: set %s", patch.name, variable.name)
        else:
            log.debug_once(patch.name, "%s declined: %s", patch.name, verdict.reason)
    except Exception as error:
        verdict = Verdict(State.FAILED, log.summary(error))
        log.warn_once(("failed", patch.name), "%s failed (%s)", patch.name, verdict.reason)
    ledger.variables[patch.name] = verdict


def undo(patch: Patch) -> None:
    ledger.variables.pop(patch.name, None)
    if (variable := patch.variable) and variable.name in _set_by_us:
        _set_by_us.discard(variable.name)
        if os.environ.get(variable.name) == variable.value:
            del os.environ[variable.name]
