"""The operating system: which one it is, its kernel, and on Windows its C++ headers."""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

LINUX, WSL, WINDOWS = "Linux", "WSL", "Windows"
_VSWHERE_SECONDS = 5


def name() -> str:
    """WSL is not Linux here: it reaches the card through Windows' driver."""
    system = platform.system()
    return WSL if system == LINUX and "microsoft" in platform.release().lower() else system


def kernel() -> str | None:
    """`7.0.12-200.fc44.x86_64` gives `7.0.12`."""
    found = re.match(r"\d+\.\d+\.\d+", platform.release())
    return found[0] if found else None


def ubuntu_kernel() -> str | None:
    """`7.0.0-28-generic` gives `7.0.0-28`. Other kernels number their builds differently."""
    found = re.fullmatch(r"(\d+\.\d+\.\d+-\d+)-(generic|lowlatency)", platform.release())
    return found[1] if found else None


def has_msvc() -> bool | None:
    """Whether Visual Studio's C++ headers are installed. None if its installer will not say."""
    # A developer prompt, or a portable copy.
    if os.environ.get("VCINSTALLDIR") or shutil.which("cl"):
        return True
    roots = filter(None, map(os.environ.get, ("PROGRAMFILES(X86)", "PROGRAMFILES")))
    for studio in (Path(root, "Microsoft Visual Studio") for root in roots):
        if any(map(_has_headers, studio.glob("*/*"))):
            return True
        if (vswhere := studio / "Installer" / "vswhere.exe").is_file():
            try:
                if any(map(_has_headers, _installations(vswhere))):
                    return True
            except (OSError, subprocess.SubprocessError):
                return None
    return False


def _has_headers(installation: Path) -> bool:
    return any(installation.glob("VC/Tools/MSVC/*/include/vcruntime.h"))


def _installations(vswhere: Path) -> list[Path]:
    """Visual Studio can be put on any drive, and only its installer knows where."""
    listed = subprocess.run(
        [vswhere, "-products", "*", "-prerelease", "-utf8", "-property", "installationPath"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_VSWHERE_SECONDS,
        check=True,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )
    return [Path(line) for line in listed.stdout.decode(errors="replace").splitlines() if line]
