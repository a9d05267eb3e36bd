"""Runs the real hosts with no AMD GPU. Only the hardware boundary and aiter are stand-ins."""

from tests.rig.machine import AITER, DEFAULT_CARD, ROOT, environment, has_gpu
from tests.rig.process import Result, run, run_pytest
from tests.rig.releases import RELEASES

__all__ = [
    "AITER",
    "DEFAULT_CARD",
    "RELEASES",
    "ROOT",
    "Result",
    "environment",
    "has_gpu",
    "run",
    "run_pytest",
]
