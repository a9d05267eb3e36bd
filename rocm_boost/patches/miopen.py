"""Stops MIOpen from timing hopeless solvers, which costs a first VAE decode minutes on RDNA."""

from __future__ import annotations

from collections.abc import Sequence

from rocm_boost.dispatch.patch import Patch, Variable
from rocm_boost.hardware.architectures import DISPLAY_ONLY, RDNA3_PLUS
from rocm_boost.hardware.devices import Device
from rocm_boost.state import process
from rocm_boost.verdicts import State, Verdict


def _predict(gpus: Sequence[Device]) -> Verdict:
    if "miopen" in process.settings.enabled:
        return Verdict(State.ON, "ROCM_BOOST_ENABLE names it")
    # The variable reaches every card in the process, and costs speed on some.
    computing = [gpu for gpu in gpus if gpu.arch not in DISPLAY_ONLY] or gpus
    for gpu in computing:
        if gpu.error and gpu.arch is None:
            return Verdict(State.OFF, f"torch cannot describe {gpu.name}")
        if gpu.arch not in RDNA3_PLUS:
            return Verdict(State.OFF, f"{gpu.arch or gpu.name} is not RDNA 3+")
    if not computing:
        return Verdict(State.OFF, "no AMD GPU")
    return Verdict(State.ON, "every GPU in use is RDNA 3+")


PATCH = Patch(
    "miopen",
    "Shortens the search before a first convolution",
    variable=Variable("MIOPEN_SEARCH_CUTOFF", "1", _predict),
)
