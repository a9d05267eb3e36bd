"""Starts and stops the package in this process, and keeps it in step with the settings."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping

from rocm_boost import import_hook, log, registry, settings
from rocm_boost.dispatch.site import VARIABLES_SITE
from rocm_boost.hardware import devices
from rocm_boost.patches import PATCHES
from rocm_boost.runs.recorder import Recorder
from rocm_boost.runtime.engine import Engine
from rocm_boost.settings import Settings
from rocm_boost.state import process

SCHEMA = settings.Schema(
    parameters={patch.name: patch.parameters for patch in PATCHES},
    sites=(*(site.name for site in registry.SITES), VARIABLES_SITE),
    # Forced on, a rescue slows every call.
    not_enabled_by_all=[patch.name for patch in PATCHES if patch.rescue],
    not_disabled_by_all=[patch.name for patch in PATCHES if patch.survives_disable_all],
)
STOPPED = Settings(disabled=frozenset({*SCHEMA.parameters, settings.TRIAL, settings.RUNS}))

process.dispatchers = registry.new_dispatchers()
_recorder = process.recorder = Recorder()
_engine = Engine(PATCHES, process.dispatchers.values())


def read_settings(environ: Mapping[str, str] = os.environ) -> Settings:
    return settings.parse(environ, SCHEMA)


def read_settings_if_idle() -> None:
    """Until the package starts, nothing else reads the variables. This patches nothing."""
    with process.lock:
        if not process.is_running:
            _put_in_force(read_settings())


def _put_in_force(chosen: Settings) -> None:
    process.settings = chosen
    process.devices.clear()  # They carry the simulated architecture.


def _start_under(chosen: Settings, *, on: bool = True) -> None:
    # Without the variable, the log's level is the program's to set.
    if chosen.log or process.settings.log:
        log.set_level(chosen.log or "warning")
    _put_in_force(chosen)
    _engine.switch(on=on)


def _warn_of_problems() -> None:
    for problem in process.settings.problems:
        log.warn_once(problem, "%s", problem)


def watches(name: str) -> bool:
    """Whether `catch_up` must hear of this module of a host."""
    return _engine.watches(name) or (process.variables_read or {}) != settings.ours(os.environ)


def catch_up(name: str | None) -> None:
    """Patch module `name`, which has just run, or with None whatever is imported.

    The variables are read again here and never during a call: programs set them between imports,
    and a worker may be sent them only after it has started.
    """
    # One step, so that a thread that finds the variables read finds the engine running too.
    with process.lock:
        changed = not process.settings_are_pinned and _follow_variables(again=name is None)
    if changed:
        _warn_of_problems()
        _engine.follow_hardware()
        _recorder.follow_settings()
    if name is not None:
        _engine.module_loaded(name)
    if changed or name is None:
        _engine.patch_imported()


def _follow_variables(*, again: bool) -> bool:
    """Returns whether they have changed."""
    finder = import_hook.finder()
    # Asked under the lock: `deactivate` may have come since the finder looked.
    if not (finder and finder.active and finder.can_help()):
        if process.is_running:
            undo()
        return False
    found = settings.ours(os.environ)
    changed, process.variables_read = found != process.variables_read, found
    if changed or again:
        chosen = read_settings(found)
        # A misspelt ROCM_BOOST_ARCH earns its warning, and no patch on another vendor's GPU.
        _start_under(chosen, on=devices.is_rocm() or chosen.arch is not None)
    return changed


def undo() -> None:
    with process.lock:
        process.variables_read = None
        _engine.switch(on=False)
        _recorder.follow_settings()


@contextlib.contextmanager
def using(chosen: Settings) -> Iterator[None]:
    """Run under these settings, on any build of torch. For `bench`, `tune` and tests."""
    before = process.settings
    was_running, was_pinned = process.is_running, process.settings_are_pinned
    process.settings_are_pinned = True
    if finder := import_hook.finder():
        finder.watches = watches  # A host may be imported meanwhile.
    try:
        _run_under(chosen)
        yield
    finally:
        process.settings_are_pinned = was_pinned
        if was_running:
            _run_under(before)
        else:
            _start_under(before, on=False)
            undo()


def _run_under(chosen: Settings) -> None:
    _start_under(chosen)
    _warn_of_problems()
    _engine.follow_hardware()
    _engine.patch_imported()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=process.after_fork)
