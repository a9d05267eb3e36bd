"""The one table of AMD architectures, and the parser of their names."""

from __future__ import annotations

import re

_MEMBERS = {
    "GCN": "gfx700 gfx701 gfx702 gfx801 gfx802 gfx803 gfx805 gfx810 "
    "gfx900 gfx902 gfx904 gfx906 gfx909 gfx90c",
    "CDNA": "gfx908 gfx90a gfx940 gfx941 gfx942 gfx950",
    "RDNA 1": "gfx1010 gfx1011 gfx1012 gfx1013",
    "RDNA 2": "gfx1030 gfx1031 gfx1032 gfx1033 gfx1034 gfx1035 gfx1036 gfx1037",
    "RDNA 3": "gfx1100 gfx1101 gfx1102 gfx1103",
    "RDNA 3.5": "gfx1150 gfx1151 gfx1152 gfx1153",
    "RDNA 4m": "gfx1170 gfx1171",
    "RDNA 4": "gfx1200 gfx1201",
    "gfx1250": "gfx1250",  # An Instinct part, although its name starts like RDNA 4's.
}
FAMILIES = {arch: family for family, members in _MEMBERS.items() for arch in members.split()}

_NAME = re.compile(r"gfx[0-9]{1,2}[0-9a-f]{2}")
_SHARED_MEMORY_KIB = {"gfx950": 160, "gfx1250": 320}


def members(*families: str) -> frozenset[str]:
    return frozenset(arch for family in families for arch in _MEMBERS[family].split())


class _EveryCard(frozenset[str]):
    def __contains__(self, arch: object) -> bool:
        return arch is not None


EVERY_CARD: frozenset[str] = _EveryCard(FAMILIES)
"""A gate that also lets in the cards that the table lacks."""
RDNA3_PLUS = members("RDNA 3", "RDNA 3.5", "RDNA 4m", "RDNA 4")
DISPLAY_ONLY = frozenset(
    f"gfx{name}" for name in (700, 801, 810, 902, 909, "90c", 1013, 1033, 1035, 1036, 1037)
)
"""The GPUs inside processors before RDNA 3. Beside a Radeon, nobody means to compute on one."""


def parse(name: object) -> str | None:
    """`gfx90a:sramecc+:xnack-` gives `gfx90a`; another vendor's name gives None."""
    if not isinstance(name, str):
        return None
    bare = name.partition(":")[0].strip().lower()
    return bare if _NAME.fullmatch(bare) else None


def is_rdna(arch: str | None) -> bool:
    return FAMILIES.get(arch or "", "").startswith("RDNA")


def family(arch: str | None) -> str | None:
    return FAMILIES.get(arch or "")


def shared_memory(arch: str | None) -> int:
    """Bytes of shared memory that one workgroup may use."""
    return _SHARED_MEMORY_KIB.get(arch or "", 64) * 1024


def describe(archs: frozenset[str]) -> str:
    """A short name for a set of architectures: whole families by name, the rest one by one."""
    if archs == EVERY_CARD:
        return "every AMD card"
    if archs == frozenset(filter(is_rdna, FAMILIES)):
        return "RDNA"
    names: list[str] = []
    if archs >= RDNA3_PLUS:
        names, archs = ["RDNA 3+"], archs - RDNA3_PLUS
    for name in _MEMBERS:
        whole = members(name)
        names += [name] if len(whole) > 2 and whole <= archs else sorted(whole & archs)
    return ", ".join(names)
