"""The process's one engine, and the settings that it runs under."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping

from rocm_boost import _hook, log, settings
from rocm_boost.hardware import devices
from rocm_boost.patches import PATCHES
from rocm_boost.patching import ledger
from rocm_boost.patching.engine import Engine
from rocm_boost.routes.seams import PLUMBING
from rocm_boost.settings import Settings
from rocm_boost.tuning import conditions

SCHEMA = {patch.name: patch.parameters for patch in PATCHES}
STOPPED = Settings(disabled=frozenset({*SCHEMA, settings.TRIAL}))

# `importlib.reload` must not lose the record of what to undo.
_engine: Engine = globals().get("_engine") or Engine(PATCHES, PLUMBING)
_variables: Mapping[str, str] | None = globals().get("_variables")
"""The variables as they were last read."""
_overridden: bool = globals().get("_overridden", False)


def read_settings(environ: Mapping[str, str] = os.environ) -> Settings:
    # Forced on, a rescue slows every call.
    return settings.parse(environ, SCHEMA, [patch.name for patch in PATCHES if patch.rescue])


def is_running() -> bool:
    return _engine.is_running


def adopt(chosen: Settings) -> None:
    """Make these the settings in force, without patching anything."""
    _put_in_force(chosen)
    _warn_of_problems(chosen)


def _put_in_force(chosen: Settings) -> None:
    # Without the variable, the level is the program's to set.
    if chosen.log or settings.current.log:
        log.set_level(chosen.log or "warning")
    settings.current = chosen
    devices.simulate(chosen.arch)


def _warn_of_problems(chosen: Settings) -> None:
    for problem in chosen.problems:
        log.warn_once(problem, "%s", problem)


def watches(name: str) -> bool:
    """Whether `catch_up` must hear of this module of a host."""
    return _engine.watches(name) or (_variables or {}) != settings.ours(os.environ)


def catch_up(name: str | None) -> None:
    """Patch module `name`, which has just run, or with None whatever is imported.

    The variables are read again here and never during a call: programs set them between imports,
    and vLLM hands them to a Ray worker only after it has started.
    """
    # One step, so that a thread that finds the variables read finds the engine running too.
    with _engine.lock:
        changed = not _overridden and _follow_variables(again=name is None)
    if changed:
        _warn_of_problems(settings.current)
        _engine.follow_hardware()
    if name is not None:
        _engine.module_loaded(name)
    if changed or name is None:
        _engine.patch_imported()


def _follow_variables(*, again: bool) -> bool:
    """Returns whether they have changed."""
    global _variables
    finder = _hook.installed()
    # Asked under the lock: `deactivate` may have come since the finder looked.
    if not (finder and finder.active and _hook.can_help()):
        if is_running():
            undo()
        return False
    found = settings.ours(os.environ)
    changed, _variables = found != _variables, found
    if changed or again:
        chosen = read_settings(found)
        _put_in_force(chosen)
        # A misspelt ROCM_BOOST_ARCH earns its warning, and no patch on another vendor's GPU.
        _engine.switch(on=devices.is_rocm() or chosen.arch is not None)
    return changed


def undo() -> None:
    global _variables
    with _engine.lock:
        _variables = None
        settings.current = STOPPED  # For wrappers of ours that someone else still holds.
        _engine.switch(on=False)


@contextlib.contextmanager
def using(chosen: Settings) -> Iterator[None]:
    """Run under these settings, on any build of torch. For `bench`, `tune` and tests."""
    global _overridden
    before, was_running, was_overridden = settings.current, is_running(), _overridden
    _overridden = True
    if finder := _hook.installed():
        finder.watches = watches  # A host may be imported meanwhile.
    try:
        _run_under(chosen)
        yield
    finally:
        _overridden = was_overridden
        if was_running:
            _run_under(before)
        else:
            _put_in_force(before)
            undo()


def _run_under(chosen: Settings) -> None:
    adopt(chosen)
    _engine.switch(on=True)
    _engine.follow_hardware()
    _engine.patch_imported()


def _after_fork() -> None:
    _engine.lock = threading.RLock()  # Its holder may not exist in the child.
    conditions.reset()
    ledger.zero_counts()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
