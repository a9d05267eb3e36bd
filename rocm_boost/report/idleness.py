"""Why no patch at all can run on a machine, and what its owner can do next."""

from __future__ import annotations

import sys
from typing import NamedTuple

from rocm_boost.report.machine import Machine
from rocm_boost.state import process


class Idleness(NamedTuple):
    cause: str
    remedy: str | None = None
    """None where a warning has it."""


def of(hook: str, here: Machine) -> Idleness | None:
    if here.is_remote:
        return None
    if hook == "missing" and not process.is_running:
        return Idleness("the import hook did not run")
    if here.failure:
        return Idleness("torch does not work here")
    if here.build is None:
        return Idleness(
            "torch is not installed",
            f"Install a ROCm build of torch for your card into {sys.prefix}. If another "
            "environment has one already, install rocm-boost there.",
        )
    if process.settings.arch:
        return None
    if not here.is_rocm:
        remedy = (
            "It needs an AMD GPU, and a ROCm build of torch. To see what a card would get, set "
            "ROCM_BOOST_ARCH=gfx1100 or the like, and run this again."
        )
        cause = f"torch is a {here.build.platform} build, not a ROCm one"
        return Idleness(cause, None if here.cards_in_use else remedy)
    return Idleness("torch sees no GPU") if here.torch_sees_none else None
