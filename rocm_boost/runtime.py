"""The process's one engine, and the settings that it runs under."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping

from rocm_boost import log, settings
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
"""The variables that the running engine was started with."""
_overridden = False

watches = _engine.watches


def read_settings(environ: Mapping[str, str] = os.environ) -> Settings:
    return settings.parse(environ, SCHEMA)


def is_running() -> bool:
    return _variables is not None or _overridden


def adopt(chosen: Settings) -> None:
    """Make these the settings in force, without patching anything."""
    settings.current = chosen
    devices.simulate(chosen.arch)
    if chosen.log:
        log.set_level(chosen.log)
    for problem in chosen.problems:
        log.warn_once(problem, "%s", problem)


def catch_up(name: str | None) -> None:
    """Patch module `name`, which has just run, or with None whatever is imported.

    The variables are read again here and never during a call: programs set them between imports,
    and vLLM hands them to a Ray worker only after it has started.
    """
    global _variables
    if not _overridden:
        with _engine.lock:
            found = settings.ours(os.environ)
            changed, _variables = found != _variables, found
            if changed:
                adopt(read_settings(found))
        if changed or name is None:
            _engine.start()
    if name is not None:
        _engine.module_loaded(name)


def undo() -> None:
    global _variables
    _variables = None
    settings.current = STOPPED  # For wrappers of ours that lie under someone else's.
    _engine.stop()


@contextlib.contextmanager
def using(chosen: Settings) -> Iterator[None]:
    """Run under these settings, on any build of torch. For `bench`, `tune` and tests."""
    global _overridden
    before, was_running, was_overridden = settings.current, is_running(), _overridden
    _overridden = True
    try:
        adopt(chosen)
        _engine.start()
        yield
    finally:
        _overridden = was_overridden
        adopt(before)
        if was_running:
            _engine.start()
        else:
            undo()


def _after_fork() -> None:
    _engine.lock = threading.RLock()  # Its holder may not exist in the child.
    conditions.reset()
    ledger.zero_counts()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
