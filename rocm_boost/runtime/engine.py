"""Installs each site as its host's module finishes importing, and removes it again.

This runs inside a host's import, so its thread holds the locks of half-imported modules. To rule
out deadlock, nothing under `process.lock` imports, logs, runs an installer or waits for torch's GPU
start-up. Two threads may therefore prepare the same swaps at once; only the first applies them.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Sequence
from types import ModuleType

from rocm_boost import import_hook, installed, log
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.dispatch.patch import Patch
from rocm_boost.hardware import devices
from rocm_boost.hardware.devices import Device
from rocm_boost.runtime import variables
from rocm_boost.runtime.installation import Attempt, Installation
from rocm_boost.runtime.notices import Notices
from rocm_boost.state import process
from rocm_boost.verdicts import State, Verdict


class Engine:
    def __init__(self, patches: Sequence[Patch], dispatchers: Iterable[Dispatcher]) -> None:
        self._patches = patches
        self._installations = [Installation(dispatcher) for dispatcher in dispatchers]
        self._catch_alls = [each for each in self._installations if each.site.catch_all]
        sites = [each.site for each in self._installations]
        self._named = {name for site in sites for name in (site.host, *site.modules)}
        self._further = re.compile("|".join(filter(None, (s.further_modules for s in sites))))
        self._notices = Notices()
        self._switches = 0
        self._needed_by_cards: set[Installation] = set()
        """The catch-all sites at which a patch could apply. Empty until the cards are known."""

    def watches(self, name: str) -> bool:
        return name in self._named or self._further.fullmatch(name) is not None

    def switch(self, *, on: bool) -> None:
        """Forget what earlier settings decided, and undo what the current ones do not want."""
        with process.lock:
            process.is_running = on
            self._switches += 1
            for installation in self._installations:
                installation.dispatcher.forget_plans()
            unwanted = [each for each in self._installations if not self._is_wanted(each)]
            # Twice: where two sites wrap one object, the inner wrapper comes out after the outer.
            for installation in unwanted * 2:
                installation.undo()
            if not on:
                self._needed_by_cards.clear()
                self._notices.forget()
                for patch in self._patches:
                    variables.undo(patch)

    def follow_hardware(self) -> None:
        """Decide anew what depends on the cards: now, or when torch starts them."""
        for patch in self._patches:
            variables.decide_anew(patch)
        if not process.is_running:
            return
        self._notices.await_gpus()
        try:
            # ROCM_BOOST_ARCH and ROCM_BOOST_ENABLE reach CPU tensors too, so they do not wait.
            if process.settings.arch or process.settings.enabled or not devices.is_started():
                self._follow_cards([])
            if not all(each.dispatcher.is_switched_off for each in self._catch_alls):
                devices.when_started(self._follow_cards)
        except Exception as error:
            log.debug("cannot look at the cards: %r", error)
            # Any card may need them. Their first call meets the same fault, and warns of it.
            for installation in self._catch_alls:
                self._set_needed(installation, True)

    def _follow_cards(self, gpus: Sequence[Device]) -> None:
        cards = [devices.get(devices.CPU), *gpus]
        for installation in self._catch_alls:
            could_apply = map(installation.dispatcher.could_apply_on, cards)
            self._set_needed(installation, process.is_running and any(could_apply))

    def _set_needed(self, installation: Installation, is_needed: bool) -> None:
        with process.lock:
            if is_needed:
                self._needed_by_cards.add(installation)
            else:
                self._needed_by_cards.discard(installation)
                installation.undo()
        self._sweep(installation.site.modules)

    def patch_imported(self) -> None:
        if process.is_running:
            self._sweep(filter(self.watches, list(sys.modules)))

    def module_loaded(self, name: str) -> None:
        """Patch a module that has just run, for the first time or on a reload."""
        with process.lock:
            for installation in self._installations:
                installation.forget(name)
        if process.is_running:
            self._visit(name)
            # Another finder may have answered for a module before ours was asked.
            self._sweep(self._named)

    def _is_wanted(self, installation: Installation) -> bool:
        if installation.site.catch_all and installation not in self._needed_by_cards:
            return False
        return process.is_running and not installation.dispatcher.is_switched_off

    def _sweep(self, names: Iterable[str]) -> None:
        finder = import_hook.finder()
        for name in sorted(filter(finder.is_ready, names) if finder else names):
            self._visit(name)

    def _visit(self, name: str) -> None:
        module = sys.modules.get(name)
        if module is None:
            return
        for installation in self._installations:
            if installation.covers(name):
                self._install(installation, name, module)
            elif name == installation.site.host:
                self._check_present(installation, module)

    def _install(self, installation: Installation, name: str, module: ModuleType) -> None:
        # If another thread switched meanwhile, the swaps may wrap objects that it has taken out.
        while not installation.has_seen(name, module) and self._is_wanted(installation):
            switches = self._switches
            attempt = installation.prepare(name, module)
            with process.lock:
                if switches != self._switches or installation.has_seen(name, module):
                    continue
                attempt = installation.commit(name, attempt)
            self._notices.tell_of(installation.dispatcher, attempt)
            return

    def _check_present(self, installation: Installation, host: ModuleType) -> None:
        """A module that has been renamed is never imported, so its absence must be looked for."""
        site = installation.site
        if installation.has_seen(site.host, host) or not self._is_wanted(installation):
            return
        missing = Attempt(None, Verdict(State.UNSUPPORTED, f"there is no {site.modules[0]}"))
        is_missing = (
            any(each.patch.repair for each in installation.dispatcher.patches)
            and installed.module_file(site.host)
            and not any(map(installed.module_file, site.modules))
        )
        with process.lock:
            if not self._is_wanted(installation):
                return
            installation.commit(site.host, Attempt(host))
            if is_missing:
                installation.commit(site.modules[0], missing)
        if is_missing:
            self._notices.tell_of(installation.dispatcher, missing)
