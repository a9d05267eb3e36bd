"""The document that `bench --json` prints. People publish it, so it holds nothing personal."""

from __future__ import annotations

import contextlib
import dataclasses
import getpass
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
_COMMON_NAMES = {"amd", "gpu", "rocm", "root", "torch", "triton", "user", *registry.LIBRARIES}
"""As a user's or a machine's, these name nobody, and a reason needs the words."""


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
    """As plain data, with figures rounded and nothing personal in a reason."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {name: _published(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_published(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.4g}")
    return _without_names(_without_folders(value)) if key == "reason" and value else value


def _without_folders(text: str) -> str:
    # These may hold spaces, which the pattern takes for a path's end.
    for folder in sorted({sys.prefix, os.path.expanduser("~")}, key=len, reverse=True):
        if len(folder) > 1:
            # Windows takes either slash and any case, and an error doubles its backslashes.
            pattern = r"[\\/]+".join(map(re.escape, re.split(r"[\\/]+", folder)))
            text = re.sub(pattern, "~", text, flags=re.IGNORECASE)
    return _FOLDERS.sub("", text)


def _without_names(text: str) -> str:
    """Caches are named after the user, and a socket's error names the machine."""
    names = {platform.node(): "<host>"}
    with contextlib.suppress(OSError, KeyError, ImportError):  # A container's user may have none.
        names[getpass.getuser()] = "<user>"
    for name, mask in names.items():
        if len(name) > 2 and name.lower() not in _COMMON_NAMES:
            word = rf"(?<![^\W_]){re.escape(name)}(?![^\W_])"  # An underscore ends a word too.
            text = re.sub(word, mask, text, flags=re.IGNORECASE)
    return text
