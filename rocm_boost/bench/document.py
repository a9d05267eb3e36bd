"""The document that `bench --json` prints. People publish it, so it holds nothing personal."""

from __future__ import annotations

import dataclasses
import os
import platform
import re
import shlex
import sys
from collections.abc import Sequence
from typing import Any

import rocm_boost
from rocm_boost import installed, registry
from rocm_boost.bench.rows import Row
from rocm_boost.hardware.devices import Device
from rocm_boost.settings import Settings

FORMAT = 1
_FOLDERS = re.compile(r"""(?<![\w.])(?:[A-Za-z]:|~)?[\\/]+(?:[^\\/\s'"()]+[\\/]+)+""")


def build(
    device: Device, user: Settings, arguments: Sequence[str], found: Sequence[Row]
) -> dict[str, Any]:
    torch = installed.torch_build() or installed.TorchBuild("unknown")
    packages = ("triton", *registry.LIBRARIES)
    return {
        "format": FORMAT,
        "command": _command(user, arguments),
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
        "results": [_entry(row) for row in found],
    }


def _kind(device: Device, build: installed.TorchBuild) -> str:
    if not device.is_gpu:
        return "cpu"
    return "amd" if build.hip else "other"


def _command(user: Settings, arguments: Sequence[str]) -> str:
    """Spelled from what was understood: the real command line holds paths."""
    values = (f"{p}.{name}={v}" for p, set_ in user.values.items() for name, v in set_.items())
    variables = {"ARCH": user.arch, "SET": ",".join(values)}
    words = [f"ROCM_BOOST_{name}={text}" for name, text in variables.items() if text]
    return shlex.join([*words, "rocm-boost", "bench", *arguments])


def _entry(row: Row) -> dict[str, Any]:
    entry: dict[str, Any] = _rounded(dataclasses.asdict(row))
    return {**entry, "reason": row.reason and _without_folders(row.reason)}


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value


def _without_folders(text: str) -> str:
    # These may hold spaces, which the pattern takes for a path's end.
    for folder in sorted({sys.prefix, os.path.expanduser("~")}, key=len, reverse=True):
        if len(folder) > 1:
            text = text.replace(folder, "~")
    return _FOLDERS.sub("", text)
