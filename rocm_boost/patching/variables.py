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

_replaced: dict[str, str | None] = {}
"""The variables that we have set, each with what it was before: unset or empty."""


def _is_ours(variable: Variable) -> bool:
    return variable.name in _replaced and os.environ.get(variable.name) == variable.value


def _users_choice(variable: Variable) -> Verdict | None:
    # Empty counts as unset: it is what `NAME=` leaves, and no library accepts it.
    if (value := os.environ.get(variable.name)) and not _is_ours(variable):
        return Verdict(State.OFF, f"{variable.name}={value} is already set, and that wins")
    return None


def predict(variable: Variable, gpus: Sequence[Device]) -> Verdict:
    return _users_choice(variable) or variable.predict(gpus)


def decided(patch: Patch) -> Verdict | None:
    """What this process decided, if it has. The program may have changed the variable since."""
    verdict, variable = ledger.variables.get(patch.name), patch.variable
    if verdict and variable and verdict.state is State.ON and not _is_ours(variable):
        return _users_choice(variable) or Verdict(State.OFF, f"the program unset {variable.name}")
    return verdict


def apply(patch: Patch) -> None:
    """Decide now if the hardware does not matter, and otherwise when torch starts the GPU."""
    chosen, variable = settings.current, patch.variable
    if variable is None or patch.name in ledger.variables:
        return
    is_enabled = patch.name in chosen.enabled
    if variable.measure is None:
        needs_gpus = not (chosen.arch or is_enabled)
    elif chosen.arch:  # A misdetected card still gets its trial.
        needs_gpus = devices.is_rocm() and not is_enabled
    else:  # Even when enabled, it must not reach a card that it harms.
        needs_gpus = True
    if needs_gpus:
        devices.when_started(functools.partial(_decide, patch, variable))
    else:
        _decide(patch, variable, [devices.get(devices.CPU)])


def _decide(patch: Patch, variable: Variable, gpus: Sequence[Device]) -> None:
    # torch's queue keeps a call from each `apply`, and cannot take one back.
    if patch.name in settings.current.disabled or patch.name in ledger.variables:
        return
    try:
        verdict = predict(variable, gpus)
        if verdict.state is State.TRIAL and variable.measure:
            verdict = variable.measure(gpus)
        if verdict.state is State.TRIAL:
            verdict = Verdict(State.OFF, "its check could not run now; the next start tries again")
        if verdict.state is State.ON:
            _replaced.setdefault(variable.name, os.environ.get(variable.name))
            os.environ[variable.name] = variable.value
            log.info_once(patch.name, "%s took effect: set %s", patch.name, variable.name)
        else:
            log.debug_once(patch.name, "%s declined: %s", patch.name, verdict.reason)
    except Exception as error:
        verdict = Verdict(State.FAILED, log.summary(error))
        log.warn_once(("failed", patch.name), "%s failed (%s)", patch.name, verdict.reason)
    ledger.variables[patch.name] = verdict


def undo(patch: Patch) -> None:
    ledger.variables.pop(patch.name, None)
    if (variable := patch.variable) is None:
        return
    is_ours, before = _is_ours(variable), _replaced.pop(variable.name, None)
    if is_ours and before is None:
        os.environ.pop(variable.name, None)
    elif is_ours and before is not None:
        os.environ[variable.name] = before
