"""Patches that set an environment variable for the whole process."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence

from rocm_boost import log
from rocm_boost.dispatch.patch import Patch, Variable
from rocm_boost.dispatch.site import VARIABLES_SITE
from rocm_boost.hardware import devices
from rocm_boost.hardware.devices import Device
from rocm_boost.state import process
from rocm_boost.verdicts import State, Verdict


def _is_ours(variable: Variable) -> bool:
    return (
        variable.name in process.replaced_variables
        and os.environ.get(variable.name) == variable.value
    )


def _users_choice(variable: Variable) -> Verdict | None:
    # Empty counts as unset: it is what `NAME=` leaves, and no library accepts it.
    if (value := os.environ.get(variable.name)) and not _is_ours(variable):
        return Verdict(State.OFF, f"{variable.name}={value} is already set, and that wins")
    return None


def predict(variable: Variable, gpus: Sequence[Device]) -> Verdict:
    return _users_choice(variable) or variable.predict(gpus)


def decided(patch: Patch) -> Verdict | None:
    """What this process decided, if it has. The program may have changed the variable since."""
    verdict, variable = process.variables.get(patch.name), patch.variable
    if verdict and variable and verdict.state is State.ON and not _is_ours(variable):
        return _users_choice(variable) or Verdict(State.OFF, f"the program unset {variable.name}")
    return verdict


def decide_anew(patch: Patch) -> None:
    try:
        undo(patch)
        if _is_wanted(patch):
            _apply(patch)
    except Exception as error:
        cause = log.summary(error)
        process.variables[patch.name] = Verdict(State.FAILED, cause)
        log.warn_once(("install", cause), "%s failed (%s)", patch.name, cause)


def _is_wanted(patch: Patch) -> bool:
    return process.is_running and process.settings.disabled.isdisjoint({patch.name, VARIABLES_SITE})


def _apply(patch: Patch) -> None:
    """Decide now if the hardware does not matter, and otherwise when torch starts the GPU."""
    chosen, variable = process.settings, patch.variable
    if variable is None or patch.name in process.variables:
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
    # torch's queue keeps a call from each `_apply`, and cannot take one back.
    if not _is_wanted(patch) or patch.name in process.variables:
        return
    try:
        verdict = predict(variable, gpus)
        if verdict.state is State.TRIAL and variable.measure:
            verdict = variable.measure(gpus)
        if verdict.state is State.TRIAL:
            verdict = Verdict(State.OFF, "its check could not run now; the next start tries again")
        if verdict.state is State.ON:
            process.replaced_variables.setdefault(variable.name, os.environ.get(variable.name))
            os.environ[variable.name] = variable.value
            log.info_once(patch.name, "%s took effect: set %s", patch.name, variable.name)
        else:
            log.debug_once(patch.name, "%s declined: %s", patch.name, verdict.reason)
    except Exception as error:
        verdict = Verdict(State.FAILED, log.summary(error))
        log.warn_once(("failed", patch.name), "%s failed (%s)", patch.name, verdict.reason)
    process.variables[patch.name] = verdict


def undo(patch: Patch) -> None:
    process.variables.pop(patch.name, None)
    if (variable := patch.variable) is None:
        return
    is_ours, before = _is_ours(variable), process.replaced_variables.pop(variable.name, None)
    if is_ours and before is None:
        os.environ.pop(variable.name, None)
    elif is_ours and before is not None:
        os.environ[variable.name] = before
