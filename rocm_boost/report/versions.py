"""The software and the variables that a bug report should name."""

from __future__ import annotations

import platform
import sys
from collections.abc import Mapping
from typing import Any

from rocm_boost import installed, registry, settings
from rocm_boost.hardware import kfd
from rocm_boost.hosts import HOSTS
from rocm_boost.installed import TorchBuild
from rocm_boost.patches import PATCHES
from rocm_boost.report.advice import known_faults, system

# By name and never by pattern: people paste this page in public.
_OTHER_VARIABLES = (
    *(patch.variable.name for patch in PATCHES if patch.variable),
    *kfd.VISIBILITY,
    kfd.OVERRIDE,
    *known_faults.variables(system.LINUX),  # Under `--kfd` these rows apply on any system.
    *(name for host in HOSTS for name in host.variables),
)


def of_stack(build: TorchBuild | None) -> dict[str, str | None]:
    aotriton = installed.aotriton_version()
    return {
        "python": sys.version.split()[0],
        "os": f"{platform.system()} {platform.release()}",
        "torch": build.version if build else installed.version("torch"),
        "platform": build.platform if build else None,
        "triton": installed.version("triton"),
        "aotriton": None if aotriton is None else ".".join(map(str, aotriton)) or "unknown",
        "aiter": installed.version("aiter") if installed.has_aiter() else None,
        "wrapt": installed.version("wrapt"),
    }


def of_hosts() -> list[dict[str, Any]]:
    hosts = []
    for name, (oldest, newest) in registry.LIBRARIES.items():
        version = installed.version(name)
        tested = _is_within(version, oldest, newest) if version else None
        hosts.append({"name": name, "version": version, "tested": tested})
    return hosts


def _is_within(version: str, oldest: str, newest: str) -> bool:
    from packaging.version import InvalidVersion, Version

    try:
        # A vendor's `0.35.0+rocm7` or `0.35.0.post1` is still that release.
        return Version(oldest) <= Version(Version(version).base_version) <= Version(newest)
    except InvalidVersion:
        return False


def of_variables(environ: Mapping[str, str]) -> dict[str, str]:
    ours = {name: value for name, value in sorted(settings.ours(environ).items()) if value}
    others = (*_OTHER_VARIABLES, *known_faults.variables(system.name()))
    return ours | {name: environ[name] for name in others if name in environ}
