"""What is installed, learned from files: nothing here imports torch or a host."""

from __future__ import annotations

import contextlib
import csv
import fnmatch
import importlib.util
import mmap
import os
import re
import sys
import zlib
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from rocm_boost.state import process

_DISTRIBUTIONS = {
    "triton": ("triton", "triton-rocm", "pytorch-triton-rocm", "triton-windows"),
    "aiter": ("amd-aiter", "aiter"),
    "_rocm_sdk_core": ("rocm-sdk-core",),
}
_RELEASE = re.compile(r"[1-9]\d*\.\d+(\.\d+)?((a|rc)\d+)?")
_ASSIGNMENT = re.compile(r"""^(\w+)(?::[^=\n]+)? = (None|'[^'\\\n]*'|"[^"\\\n]*")""", re.MULTILINE)


@dataclass(frozen=True)
class TorchBuild:
    version: str
    hip: str | None = None
    rocm: str | None = None
    cuda: str | None = None

    @property
    def platform(self) -> str:
        """HIP's version is not ROCm's, so it is named as such where a build has no other."""
        if self.hip:
            return f"ROCm {self.rocm}" if self.rocm else f"HIP {self.hip}"
        return f"CUDA {self.cuda}" if self.cuda else "CPU"


def imported(module: str, attribute: str) -> Any:
    """An attribute of a module that has been imported, or None. A lazy module stays unloaded."""
    try:
        return object.__getattribute__(sys.modules[module], attribute)
    except (KeyError, AttributeError):
        return None


def _spec(name: str) -> ModuleSpec | None:
    try:
        loaded = name in sys.modules
        spec = imported(name, "__spec__") if loaded else importlib.util.find_spec(name)
    except Exception:  # Any other package's finder has a say here.
        return None
    # A namespace package is just a folder of that name, such as a clone in the current one.
    return spec if spec is not None and spec.origin else None


def has_module(name: str) -> bool:
    """Whether a top-level package or a single module of this name is installed."""
    return _spec(name) is not None


def folder(package: str) -> Path | None:
    """The folder of a top-level package, or None if it is not installed."""
    spec = _spec(package)
    if spec is None or not spec.origin or not spec.submodule_search_locations:
        return None
    return Path(spec.origin).parent


def module_file(module: str) -> Path | None:
    package, *rest = module.split(".")
    root = folder(package)
    if root is None:
        return None
    path = root.joinpath(*rest)
    return next(filter(os.path.isfile, (path / "__init__.py", path.with_suffix(".py"))), None)


def source(module: str) -> str | None:
    """The source that importing this module would run."""
    return _read(module_file(module))


def source_of(module: ModuleType) -> str | None:
    """The source that this module did run, whatever the import path has become since."""
    name = vars(module).get("__file__")
    return _read(Path(name)) if isinstance(name, str) and name.endswith(".py") else None


def _read(path: Path | None) -> str | None:
    try:
        return path.read_text(encoding="utf-8", errors="replace") if path else None
    except OSError:
        return None


def releases(*packages: str) -> str:
    """As in `sglang 1.0.1, aiter 0.1.9`."""
    return ", ".join(f"{package} {version(package)}" for package in packages)


def version(package: str) -> str | None:
    if package not in process.versions:
        process.versions[package] = _read_version(package)
    return process.versions[package]


def _read_version(package: str) -> str | None:
    from importlib import metadata

    if folder(package) is None:
        return None
    for name in _DISTRIBUTIONS.get(package, (package,)):
        try:
            return metadata.version(name) or "unknown"
        except (metadata.PackageNotFoundError, KeyError, ValueError, OSError):
            continue
    return "unknown"


def torch_build() -> TorchBuild | None:
    loaded = imported("torch", "version")
    if loaded is not None:
        fields = vars(loaded)
    elif (text := source("torch.version")) is not None:
        found = _ASSIGNMENT.findall(text)
        fields = {name: None if value == "None" else value[1:-1] for name, value in found}
    else:
        return None
    values = (fields.get(name) for name in ("hip", "rocm", "cuda"))
    platforms = (value if isinstance(value, str) else None for value in values)
    return TorchBuild(str(fields.get("__version__", "unknown")), *platforms)


def rocm_release(build: TorchBuild) -> str | None:
    """The ROCm that torch runs on, as in `7.2.1` or `7.13.0a20260318`. None if nothing says."""
    if not build.hip:
        return None
    # HIP's number comes last, because AMD's wheels for ROCm 7.12 carry HIP 7.2. Its third part
    # is no part of ROCm's.
    hip = ".".join(build.hip.split(".")[:2])
    for text in (build.version.partition("rocm")[2], build.rocm, version("_rocm_sdk_core"), hip):
        if found := _RELEASE.match(text or ""):
            return found[0]
    return None


def torch_has_distributed() -> bool | None:
    """What `torch.distributed.is_available()` would say, or None if torch's files do not tell."""
    root = folder("torch")
    if root is None:
        return None
    for path in (root / "lib/libtorch_python.so", root / "lib/torch_python.dll"):
        with (
            contextlib.suppress(OSError, ValueError),
            path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library,
        ):
            return library.find(b"_c10d_init") >= 0  # The binding that torch itself looks for.
    return None


def has_triton() -> bool:
    if "triton" in sys.modules:
        # vLLM and SGLang put a placeholder there when Triton is missing.
        return getattr(sys.modules["triton"], "__file__", None) is not None
    return version("triton") is not None  # Remembered, where `folder` searches the path each time.


def has_aiter() -> bool:
    """Whether AMD's aiter is there. PyPI's `aiter` is another library with the same name."""
    return "aiter.tuned_gemm" in sys.modules or module_file("aiter.tuned_gemm") is not None


def aiter_has_rows(arch: str) -> bool:
    """Whether aiter's tables hold a tuned GEMM for this architecture."""
    root = folder("aiter")
    for table in root.glob("configs/**/*bf16_tuned_gemm*.csv") if root else ():
        with (
            contextlib.suppress(OSError, csv.Error),
            table.open(encoding="utf-8-sig", errors="replace", newline="") as file,
        ):
            if any(row.get("gfx") == arch for row in csv.DictReader(file)):
                return True
    return False


def aotriton_version() -> tuple[int, ...] | None:
    """The AOTriton inside torch: None if there is none, empty if it does not say which."""
    root = folder("torch")
    if root is None:
        return None
    libraries = sorted(root.glob("lib/*aotriton*"))
    for library in libraries:
        if found := re.search(r"\.so\.(\d+)\.(\d+)\.(\d+)$", library.name):
            return tuple(map(int, found.groups()))
    try:
        header = (root / "include/aotriton/config.h").read_text(errors="replace")
    except OSError:
        return () if libraries else None
    parts = dict(re.findall(r"#define\s+AOTRITON_VERSION_(MAJOR|MINOR|PATCH)\s+(\d+)", header))
    return tuple(int(parts[name]) for name in ("MAJOR", "MINOR", "PATCH") if len(parts) == 3)


def aotriton_has_images(arch: str) -> bool | None:
    """Whether the AOTriton inside torch has this card's kernels. None if there is none inside."""
    root = folder("torch")
    library = next(root.glob("lib/*aotriton_v2*"), None) if root else None
    if library is None:
        return None
    # They lie beside the library, in folders such as `amd-gfx942` and `amd-gfx110x`.
    beside = {library.parent, library.resolve().parent}
    packs = (pack for place in beside for pack in place.glob("aotriton.images/amd-gfx*"))
    return any(
        fnmatch.fnmatchcase(arch, "gfx" + pack.name.removeprefix("amd-gfx").replace("x", "?"))
        and any(pack.glob("*"))
        for pack in packs
    )


def aotriton_images() -> str:
    """A checksum of AOTriton's kernel files. Each card's may come in a wheel of its own."""
    root = folder("torch")
    # Three levels tell a card's kernels apart, and below them lie thousands of files.
    patterns = (f"lib/aotriton.images{'/*' * depth}" for depth in (1, 2, 3))
    listing = sorted(
        (path.relative_to(root).as_posix(), path.is_file() and path.stat().st_size)
        for pattern in patterns
        if root
        for path in root.glob(pattern)
    )
    return f"{zlib.crc32(repr(listing).encode()):08x}"
