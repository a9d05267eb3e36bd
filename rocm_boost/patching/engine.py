"""Applies patches as their hosts' modules finish importing, and undoes them.

The engine runs inside a host's import, so its thread holds the locks of half-imported modules.
Hence its own lock comes last of all: nothing under it imports, logs, runs an installer or takes
torch's GPU start-up lock. Threads may prepare the same swaps at once; only the first applies them.
"""

from __future__ import annotations

import importlib
import re
import sys
import threading
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from rocm_boost import _hook, installed, log, settings
from rocm_boost.patching import ledger, variables
from rocm_boost.patching.choices import Member
from rocm_boost.patching.notices import NO_WRAPT, Notices
from rocm_boost.patching.records import Moved, Patch, Seam, State, Verdict
from rocm_boost.patching.router import Router

if TYPE_CHECKING:
    from rocm_boost.patching.swaps import Swaps

_PATCHED = Verdict(State.ON, "patched")


class _Visit(NamedTuple):
    """What came of one module at one seam. One that does not concern the seam has no verdict."""

    module: ModuleType | None
    verdict: Verdict | None = None
    swaps: Swaps | None = None


class _Post:
    """The engine's record of one seam."""

    def __init__(self, seam: Seam, members: Sequence[Member]) -> None:
        self.seam, self.router = seam, Router(seam, members)
        self.names = {member.patch.name for member in members}
        self.visits: dict[str, _Visit] = {}
        self.applied: list[Swaps] = []
        """Those from before a reload too, which live on where they were imported by name."""
        self.buried: dict[str, _Visit] = {}
        """Visits whose swaps could not be undone, because someone else's object covers ours."""

    def covers(self, name: str) -> bool:
        further = self.seam.further_modules
        return name in self.seam.modules or bool(further and re.fullmatch(further, name))

    def has_seen(self, name: str, module: ModuleType | None) -> bool:
        visit = self.visits.get(name)
        return visit is not None and visit.module is module

    def record(self, name: str, visit: _Visit) -> None:
        self.visits[name] = visit
        if visit.verdict is None:
            return
        # A further module that only mentions the target says nothing of the seam.
        verdicts = [
            verdict
            for module, (_, verdict, _) in self.visits.items()
            if verdict and (module in self.seam.modules or verdict.state is not State.UNSUPPORTED)
        ]
        if verdicts:  # One patched module does not make up for another that could not be.
            ledger.seams[self.seam.name] = min(verdicts, key=lambda v: v.state is State.ON)

    def undo(self) -> None:
        self.applied = [swaps for swaps in reversed(self.applied) if not swaps.undo()][::-1]
        visits = self.buried | self.visits
        self.buried = {name: visit for name, visit in visits.items() if visit.swaps in self.applied}
        # `bench` switches often, and a host has hundreds of modules that need no second look.
        self.visits = {name: v for name, v in visits.items() if self.covers(name) and not v.verdict}
        ledger.seams.pop(self.seam.name, None)


class Engine:
    def __init__(self, patches: Sequence[Patch], plumbing: Sequence[Seam]) -> None:
        """`plumbing` are seams that belong to no patch, and so have no kill switch."""
        self._patches = patches
        members: dict[Seam, list[Member]] = {seam: [] for seam in plumbing}
        for patch in patches:
            for site in patch.sites:
                members.setdefault(site.seam, []).append(Member(patch, site))
        self._posts = [_Post(seam, found) for seam, found in members.items()]
        self._named = {name for seam in members for name in (seam.host, *seam.modules)}
        self._further = re.compile("|".join(filter(None, (s.further_modules for s in members))))
        self._notices = Notices()
        self._switches = 0
        self.is_running = False
        self.lock = threading.RLock()

    def watches(self, name: str) -> bool:
        return name in self._named or self._further.fullmatch(name) is not None

    def switch(self, *, on: bool) -> None:
        """Forget what earlier settings decided, and undo what the current ones do not want."""
        with self.lock:
            self.is_running = on
            self._switches += 1
            for post in self._posts:
                post.router.plans.clear()
                if not self._is_wanted(post):
                    post.undo()
            if not on:
                self._notices.forget()
                for patch in self._patches:
                    variables.undo(patch)

    def follow_hardware(self) -> None:
        """Decide anew what depends on the cards: now, or when torch starts them."""
        disabled = settings.current.disabled
        for patch in self._patches:
            try:
                variables.undo(patch)
                if self.is_running and patch.name not in disabled:
                    variables.apply(patch)
            except Exception as error:
                cause = log.summary(error)
                ledger.variables[patch.name] = Verdict(State.FAILED, cause)
                log.warn_once(("apply", cause), "%s failed (%s)", patch.name, cause)
        if self.is_running and any(p.repair and p.name not in disabled for p in self._patches):
            self._notices.await_gpus()

    def patch_imported(self) -> None:
        if self.is_running:
            self._sweep(filter(self.watches, list(sys.modules)))

    def module_loaded(self, name: str) -> None:
        """Patch a module that has just run, for the first time or on a reload."""
        with self.lock:
            for post in self._posts:
                post.visits.pop(name, None)
                post.buried.pop(name, None)
        if self.is_running:
            self._visit(name)
            # Another finder may have answered for a module before ours was asked.
            self._sweep(self._named)

    def _is_wanted(self, post: _Post) -> bool:
        return self.is_running and not (post.names and post.names <= settings.current.disabled)

    def _sweep(self, names: Iterable[str]) -> None:
        for name in sorted(filter(_hook.is_ready, names)):
            self._visit(name)

    def _visit(self, name: str) -> None:
        module = sys.modules.get(name)
        if module is None:
            return
        for post in self._posts:
            if name == post.seam.host:
                self._check_present(post, module)
            elif post.covers(name):
                self._apply(post, name, module)

    def _apply(self, post: _Post, name: str, module: ModuleType) -> None:
        # Swaps that were prepared while another thread switched may rest on undone ones.
        while self._is_wanted(post) and not post.has_seen(name, module):
            switches = self._switches
            visit = _prepare(post, name, module)
            if visit is None:
                return
            with self.lock:
                if switches != self._switches or post.has_seen(name, module):
                    continue
                visit = _commit(post, visit)
                post.record(name, visit)
            if visit.verdict and visit.verdict.state is not State.ON:
                self._notices.left_alone(post.router, visit.verdict)
            return

    def _check_present(self, post: _Post, host: ModuleType) -> None:
        """A module that has been renamed is never imported, so its absence must be looked for."""
        seam = post.seam
        if not self._is_wanted(post) or post.has_seen(seam.host, host):
            return
        verdict = Verdict(State.UNSUPPORTED, f"there is no {seam.modules[0]}")
        is_missing = (
            any(member.patch.repair for member in post.router.members)
            and installed.module_file(seam.host)
            and not any(map(installed.module_file, seam.modules))
        )
        with self.lock:
            if not self._is_wanted(post):
                return
            post.record(seam.host, _Visit(host))
            if is_missing:
                post.record(seam.modules[0], _Visit(None, verdict))
        if is_missing:
            self._notices.left_alone(post.router, verdict)


def _prepare(post: _Post, name: str, module: ModuleType) -> _Visit | None:
    """Build the module's swaps, and change nothing. None means that it is too early."""
    seam, buried = post.seam, post.buried.get(name)
    if buried and buried.module is module:
        return buried  # A second wrapper would lie on top of our first.
    if name not in seam.modules and not re.search(seam.marker, installed.source_of(module) or ""):
        return _Visit(module)
    try:
        from rocm_boost.patching.swaps import Swaps
    except Exception as error:
        return _Visit(module, Verdict(State.FAILED, f"{NO_WRAPT}: {log.summary(error)}"))
    try:
        route_name, _, installer = seam.installer.partition(":")
        route = importlib.import_module(route_name)
        if not _hook.is_ready(route_name):
            return None  # Its own imports have led here. A later sweep comes back.
        swaps = Swaps()
        getattr(route, installer)(module, swaps, post.router)
    except Moved as moved:
        return _Visit(module, Verdict(State.UNSUPPORTED, str(moved)))
    except Exception as error:
        return _Visit(module, Verdict(State.FAILED, log.summary(error)))
    return _Visit(module, _PATCHED, swaps)


def _commit(post: _Post, visit: _Visit) -> _Visit:
    if visit.swaps is not None:
        try:
            visit.swaps.apply()
        except Exception as error:
            return _Visit(visit.module, Verdict(State.FAILED, log.summary(error)))
        if visit.swaps not in post.applied:
            post.applied.append(visit.swaps)
    return visit
