"""The document that `bench --json` prints. People publish it, so it holds nothing personal."""

from __future__ import annotations

import dataclasses
import os
import platform
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import rocm_boost
from rocm_boost import installed, registry, runtime
from rocm_boost.hardware.devices import Device
from rocm_boost.settings import Settings

FORMAT = 1
_FOLDERS = re.compile(r"""(?<![\w.])(?:[A-Za-z]:|~)?[\\/]+(?:[^\\/\s'"()]+[\\/]+)+""")


def build(device: Device, command: str, **findings: Any) -> dict[str, Any]:
    torch = installed.torch_build() or installed.TorchBuild("unknown")
    packages = ("triton", *registry.LIBRARIES)
    return {
        "format": FORMAT,
        "command": command,
        "device": {
            "name": device.name,
            "kind": _kind(device, torch),
            "arch": device.real_arch,
            "simulated_arch": device.simulated_arch,
            "compute_units": device.compute_units or None,
        },
        "versions": {
            "rocm_boost": rocm_boost.__version__,
            "os": platform.system(),
            "python": platform.python_version(),
            "platform": torch.platform,
            "torch": torch.version,
            **{package: installed.version(package) for package in packages},
            "aiter": installed.version("aiter") if installed.has_aiter() else None,
        },
        **_published(findings),
    }


def _kind(device: Device, build: installed.TorchBuild) -> str:
    if not device.is_gpu:
        return "cpu"
    return "amd" if build.hip else "other"


def command(user: Settings, arguments: Sequence[str]) -> str:
    """Spelled from what was understood: the real command line holds paths."""
    values = (f"{p}.{name}={v}" for p, set_ in user.values.items() for name, v in set_.items())
    variables = {"ARCH": user.arch, "SET": ",".join(values)}
    if "--models" in arguments:  # The examples choose their own patches.
        everything = runtime.read_settings({"ROCM_BOOST_DISABLE": "all"}).disabled
        disabled = "all" if user.disabled >= everything else ",".join(sorted(user.disabled))
        variables |= {"DISABLE": disabled, "ENABLE": ",".join(sorted(user.enabled))}
    words = [f"ROCM_BOOST_{name}={text}" for name, text in variables.items() if text]
    return shlex.join([*words, "rocm-boost", "bench", *arguments])


def _published(value: Any, key: str = "") -> Any:
    """As plain data, with figures rounded and no folder in a reason."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {name: _published(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_published(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.4g}")
    return _without_folders(value) if key == "reason" and value else value


def _without_folders(text: str) -> str:
    # These may hold spaces, which the pattern takes for a path's end.
    for folder in sorted({sys.prefix, os.path.expanduser("~")}, key=len, reverse=True):
        if len(folder) > 1:
            text = text.replace(folder, "~")
    return _FOLDERS.sub("", text)
