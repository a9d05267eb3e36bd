"""A row of the table of known faults, and how it is held against a machine."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from rocm_boost import installed
from rocm_boost.hardware.architectures import EVERY_CARD
from rocm_boost.report.advice import system
from rocm_boost.report.machine import Machine
from rocm_boost.verdicts import WARNING, Advice

ROCM, AOTRITON, KERNEL, UBUNTU_KERNEL = "ROCm", "AOTriton", "kernel", "Ubuntu's kernel"


class Facts(NamedTuple):
    """What every row is compared with."""

    cards: Mapping[str, int]
    """How many of each architecture are in use."""
    system: str
    versions: Mapping[str, str | None]
    """None for one that is absent or cannot be read."""

    @classmethod
    def of(cls, machine: Machine) -> Facts:
        versions = {
            ROCM: installed.rocm_release(machine.build) if machine.build else None,
            AOTRITON: ".".join(map(str, installed.aotriton_version() or ())) or None,
        }
        if machine.is_remote:  # KFD is Linux's, and this machine's kernel says nothing of theirs.
            return cls(machine.card_counts, system.LINUX, versions)
        versions |= {KERNEL: system.kernel(), UBUNTU_KERNEL: system.ubuntu_kernel()}
        return cls(machine.card_counts, system.name(), versions)


class Versions(NamedTuple):
    """The releases of one part of the stack that have a fault. With no bounds, any known one."""

    of: str
    since: str | None = None
    before: str | None = None

    def include(self, version: str | None) -> bool:
        from packaging.version import Version

        if version is None:
            return False
        # `.dev0` comes before a release's nightlies, so that they count as that release.
        since, before = (bound and Version(f"{bound}.dev0") for bound in (self.since, self.before))
        found = Version(version)
        return (not since or since <= found) and (not before or found < before)


class Setting(NamedTuple):
    """An environment variable, under each of its names."""

    names: tuple[str, ...]
    is_at_fault: Callable[[str], bool]
    """It is given each name in turn."""


@dataclass(frozen=True)
class Fault:
    """A machine hears of it only if every field that is given matches."""

    id: str
    _: KW_ONLY
    cards: frozenset[str] = EVERY_CARD
    count: int = 1
    """How many cards of one architecture it takes."""
    systems: tuple[str, ...] = (system.LINUX, system.WSL, system.WINDOWS)
    versions: Versions | None = None
    packages: tuple[str, ...] = ()
    """One of them must be installed."""
    setting: Setting | None = None
    when: Callable[[str], bool] | None = None
    """Whatever else must be so, given the architecture. It is asked last, so it may read files."""
    cause: str
    """Here and in the remedy, `{card}`, `{version}` and `{variable}` are filled in."""
    remedy: str
    source: str | None = None
    level: str = WARNING

    def advice(self, facts: Facts) -> Iterator[Advice]:
        version = facts.versions.get(self.versions.of) if self.versions else None
        variables = (
            list(filter(self.setting.is_at_fault, self.setting.names)) if self.setting else []
        )
        if (
            facts.system not in self.systems
            or (self.versions and not self.versions.include(version))
            or (self.setting and not variables)
            or (self.packages and not any(map(installed.folder, self.packages)))
        ):
            return
        for card, count in sorted(facts.cards.items()):
            if card in self.cards and count >= self.count and (not self.when or self.when(card)):
                words = {"card": card, "version": version, "variable": " and ".join(variables)}
                cause, remedy = self.cause.format(**words), self.remedy.format(**words)
                yield Advice(self.id, cause, remedy, self.level, self.source)
                return
