"""The GPUs that Linux's AMD driver lists. For `status`: it explains what torch cannot see."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

NODES = Path("/sys/class/kfd/kfd/topology/nodes")
DEV = Path("/dev")
OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
VISIBILITY = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")

_NUMBER = re.compile(r"[0-9]{1,9}")
_PROPERTY = re.compile(r"^[ \t]*(\w+)[ \t]+([0-9]{1,20})[ \t\r]*$", re.MULTILINE)
_MAX_BYTES = 2**16


class BadTopology(Exception):
    """A folder that is not a copy of KFD's `nodes`."""


@dataclass(frozen=True)
class Node:
    number: int
    arch: str | None
    """None on old kernels, which give no version."""
    unique_id: int = 0
    render_minor: int = 0


def arch_name(major: int, minor: int, stepping: int) -> str:
    return f"gfx{major}{minor:x}{stepping:x}"


def parse(number: int, text: str) -> Node | None:
    """The GPU that a `properties` file describes, or None for a CPU."""
    found = {name: int(value) for name, value in _PROPERTY.findall(text)}
    if not found.get("simd_count"):
        return None
    version = found.get("gfx_target_version")
    arch = arch_name(version // 10000, version // 100 % 100, version % 100) if version else None
    return Node(number, arch, found.get("unique_id", 0), found.get("drm_render_minor", 0))


def read(folder: Path) -> list[Node]:
    """The GPUs in a `nodes` folder, or in the one inside `folder`, in node order."""
    try:
        root = folder / "nodes" if (folder / "nodes").is_dir() else folder
        names = sorted(filter(_NUMBER.fullmatch, os.listdir(root)), key=int)
    except (OSError, ValueError) as error:
        raise BadTopology(f"cannot read {folder}: {getattr(error, 'strerror', error)}") from None
    texts = [(int(name), _text(root / name / "properties")) for name in names]
    if all(text is None for _, text in texts):
        raise BadTopology(
            f"{folder} holds no readable N/properties; it should be a copy of {NODES}"
        )
    return [node for number, text in texts if (node := parse(number, text or ""))]


def _text(path: Path) -> str | None:
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            return file.read(_MAX_BYTES).decode("utf-8-sig", "replace")
    except OSError:  # How a container hides the GPUs that it was not given.
        return None


def local() -> list[Node]:
    """This machine's GPUs. Windows and WSL2 have no KFD, and so none."""
    try:
        return read(NODES)
    except BadTopology:
        return []


def visible(nodes: Sequence[Node], environ: Mapping[str, str]) -> list[Node]:
    """The nodes that torch should count, in its order. HIP numbers what ROCr lets through."""
    rocr, hip, cuda = (environ.get(name) for name in VISIBILITY)
    return _selected(_selected(nodes, rocr), cuda if hip is None else hip)


def _selected(nodes: Sequence[Node], listed: str | None) -> list[Node]:
    if listed is None:
        return list(nodes)
    known = {f"gpu-{node.unique_id:016x}": node for node in nodes}
    known |= {str(index): node for index, node in enumerate(nodes)}
    chosen = []
    for word in listed.lower().split(","):
        if word.strip() not in known:  # The runtime stops at the first entry that names no GPU.
            break
        chosen.append(known[word.strip()])
    return list(dict.fromkeys(chosen))


def overridden_arch(text: str) -> str | None:
    """The architecture that a value of HSA_OVERRIDE_GFX_VERSION names, as in `11.0.0`."""
    found = re.fullmatch(r"([0-9]{1,2})\.([0-9]{1,2})\.([0-9]{1,2})", text.strip())
    return arch_name(*map(int, found.groups())) if found else None


def device_files(nodes: Sequence[Node]) -> list[Path]:
    """What a process must be able to open in order to use these GPUs."""
    minors = [node.render_minor for node in nodes if node.render_minor]
    return [DEV / "kfd", *(DEV / "dri" / f"renderD{minor}" for minor in minors)]
