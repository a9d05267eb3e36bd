"""Applies patches as their hosts' modules finish importing, and undoes them."""

from __future__ import annotations

import pkgutil
import re
import sys
import threading
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

from rocm_boost import _hook, installed, log, settings
from rocm_boost.hardware import devices
from rocm_boost.hardware.devices import Device
from rocm_boost.patching import ledger, variables
from rocm_boost.patching.choices import Member
from rocm_boost.patching.records import Moved, Patch, Seam, State, Verdict
from rocm_boost.patching.router import Router

if TYPE_CHECKING:
    from rocm_boost.patching.swaps import Swaps


class Engine:
    def __init__(self, patches: Sequence[Patch], plumbing: Sequence[Seam]) -> None:
        """`plumbing` are seams that belong to no patch, and so have no kill switch."""
        self._patches = patches
        members: dict[Seam, list[Member]] = {seam: [] for seam in plumbing}
        for patch in patches:
            for site in patch.sites:
                members.setdefault(site.seam, []).append(Member(patch, site))
        self._routers = [Router(seam, found) for seam, found in members.items()]
        self._named = {name for seam in members for name in (seam.host, *seam.modules)}
        self._further = re.compile("|".join(filter(None, (s.further_modules for s in members))))
        self._swaps: dict[str, Swaps] = {}
        self._seen: dict[tuple[str, str], ModuleType] = {}
        self._running = False
        self.lock = threading.RLock()

    def watches(self, name: str) -> bool:
        return name in self._named or self._further.fullmatch(name) is not None

    def module_loaded(self, name: str) -> None:
        """Patch a module that has just run, for the first time or on a reload."""
        for router in self._routers:
            if name == router.seam.host:
                self._check_present(router)
            elif _covers(router.seam, name):
                self._seen.pop((router.seam.name, name), None)
                self._apply(router, name)
        # Another finder may have answered for a module before ours was asked.
        self._apply_to(sorted(self._named))

    def start(self) -> None:
        """Bring every imported module in line with the current settings."""
        self._running = True
        for router in self._routers:
            router.plans.clear()
            if not self._is_wanted(router):
                self._undo(router)
            elif router.seam.host in sys.modules:
                self._check_present(router)
        for patch in self._patches:
            variables.undo(patch)
            if patch.name not in settings.current.disabled:
                variables.apply(patch)
        self._apply_to([name for name in list(sys.modules) if self.watches(name)])

    def stop(self) -> None:
        self._running = False
        for router in self._routers:
            router.plans.clear()
            self._undo(router)
        for patch in self._patches:
            variables.undo(patch)

    def _is_wanted(self, router: Router) -> bool:
        names = {member.patch.name for member in router.members}
        return self._running and not (names and names <= settings.current.disabled)

    def _apply_to(self, names: list[str]) -> None:
        for name in filter(_hook.is_ready, names):
            for router in self._routers:
                if _covers(router.seam, name):
                    self._apply(router, name)

    def _apply(self, router: Router, name: str) -> None:
        seam, module = router.seam, sys.modules.get(name)
        if module is None or self._seen.get((seam.name, name)) is module:
            return
        if not self._is_wanted(router):
            return
        named = name in seam.modules
        try:
            if not named and not re.search(seam.marker, installed.source(name) or ""):
                self._seen[seam.name, name] = module
                return
            # Imported before the lock is taken: an import under it could deadlock.
            from rocm_boost.patching.swaps import Swaps

            install = pkgutil.resolve_name(seam.installer)
            with self.lock:
                if not self._is_wanted(router):
                    return
                install(module, self._swaps.setdefault(seam.name, Swaps()), router)
                self._seen[seam.name, name] = module
                # One patched module does not make up for another that could not be.
                if named or seam.name not in ledger.seams:
                    ledger.seams[seam.name] = Verdict(State.ON, "patched")
        except Exception as error:
            self._seen[seam.name, name] = module
            if isinstance(error, Moved):
                self._report(router, Verdict(State.UNSUPPORTED, str(error)))
            else:
                self._report(router, Verdict(State.FAILED, log.summary(error)))

    def _check_present(self, router: Router) -> None:
        """A module that has been renamed is never imported, so its absence must be looked for."""
        seam = router.seam
        if not (self._is_wanted(router) and any(m.patch.repair for m in router.members)):
            return
        if installed.folder(seam.host) and not any(map(installed.module_file, seam.modules)):
            self._report(router, Verdict(State.UNSUPPORTED, f"there is no {seam.modules[0]}"))

    def _report(self, router: Router, verdict: Verdict) -> None:
        seam = router.seam
        ledger.seams[seam.name] = verdict
        repairs = [member for member in router.members if member.patch.repair]

        def warn(missed: list[str]) -> None:
            risk = f"; without {' and '.join(missed)}, output may be wrong" if missed else ""
            say = log.warn_once if missed or verdict.state is State.FAILED else log.info_once
            topic = ("apply", verdict.reason if verdict.state is State.FAILED else seam.host)
            say(topic, "left %s alone (%s)%s", seam.name, verdict.reason, risk)

        def warn_for(gpus: list[Device]) -> None:
            archs = {gpu.arch for gpu in gpus}
            needed = (m for m in repairs if m.is_enabled or archs & m.site.gate)
            warn([m.patch.name for m in needed if m.patch.name not in settings.current.disabled])

        if settings.current.arch or any(member.is_enabled for member in repairs):
            warn_for([devices.get(devices.CPU)])
        elif verdict.state is State.FAILED or not repairs:
            warn([member.patch.name for member in repairs])
        else:  # Most cards need no repair, and which card this is will be known only later.
            devices.when_started(warn_for)

    def _undo(self, router: Router) -> None:
        name = router.seam.name
        with self.lock:
            if name in self._swaps:
                self._swaps[name].undo()
            for seen in [seen for seen in list(self._seen) if seen[0] == name]:
                self._seen.pop(seen, None)
            ledger.seams.pop(name, None)


def _covers(seam: Seam, name: str) -> bool:
    if name in seam.modules:
        return True
    return bool(seam.further_modules and re.fullmatch(seam.further_modules, name))
