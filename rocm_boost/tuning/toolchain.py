"""Whether Triton can run our kernels here. Nothing in this file imports it."""

from __future__ import annotations

import re
import traceback

from rocm_boost import installed, log
from rocm_boost.hardware import architectures
from rocm_boost.state import process

OLDEST = (3, 5)
# 3.7 prints pages of errors for these cards, and 3.8 aborts the process.
_OLDEST_FOR_FAMILY = {"RDNA 4m": (3, 9)}
_SET_UP_MODULES = frozenset({"triton", "triton.runtime.build", "triton.runtime.driver"})
"""Triton's import, its C compiler and its start on the GPU. An error there is no kernel's fault."""


class Unusable(Exception):
    """Triton has already failed to start in this process."""


def problem(arch: str | None) -> str | None:
    """Why our kernels cannot run on this card, if that is known."""
    if not installed.has_triton():
        return "Triton is not installed"
    version = installed.version("triton") or ""
    found = tuple(map(int, re.findall(r"\d+", version)[:2]))
    oldest = _OLDEST_FOR_FAMILY.get(architectures.family(arch) or "", OLDEST)
    if found and found < oldest:
        where = "" if oldest == OLDEST else f" for {arch}"
        return f"Triton {version} is too old{where}: our kernels need {oldest[0]}.{oldest[1]}"
    return process.triton_failure


def has_failed() -> bool:
    return process.triton_failure is not None


def require() -> None:
    """Keep a plan that was made before the failure from running the compiler again."""
    if process.triton_failure:
        raise Unusable(process.triton_failure)


def is_to_blame(error: Exception) -> bool:
    """Whether this error would meet any Triton kernel. If so, it is remembered and told once."""
    if isinstance(error, Unusable):
        return True
    frames = traceback.walk_tb(error.__traceback__)
    if not any(frame.f_globals.get("__name__") in _SET_UP_MODULES for frame, _ in frames):
        return False
    process.triton_failure = f"Triton cannot start ({log.summary(error)})"
    log.warn_once(
        "toolchain",
        "%s, so our own kernels stay off. It needs a C compiler: on Windows, MSVC's build tools. "
        "The next run tries again",
        process.triton_failure,
    )
    return True
