"""Replace a host's objects through wrapt, and put back only what is still ours."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Collection, MutableMapping
from types import ModuleType
from typing import Any

import wrapt

from rocm_boost.patching.records import Moved

MARK = "_self_rocm_boost"
"""Wrappers copy or forward attributes, so this shows through someone else's wrapper too.

wrapt keeps names that start with `_self_` on the proxy.
"""

Factory = Callable[[Any], Any]


def _is_ours(target: object) -> bool:
    return getattr(target, MARK, None) is True


def _marked(factory: Factory, stock: object) -> Any:
    replacement = factory(stock)
    setattr(replacement, MARK, True)
    return replacement


def find(module: ModuleType, path: str) -> Any:
    try:
        return wrapt.resolve_path(module, path)[2]
    except AttributeError:
        raise Moved(f"{module.__name__} has no {path}") from None


def expect_parameters(function: Any, leading: Collection[str], known: Collection[str] = ()) -> None:
    """Raise Moved unless the parameters start with `leading`, and any others are `known`."""
    name = getattr(function, "__name__", "the target")
    try:
        names = list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        raise Moved(f"{name} is no longer a function") from None
    if names[: len(leading)] != list(leading) or not set(names[len(leading) :]) <= set(known):
        raise Moved(f"{name} now takes ({', '.join(names)})")


class Swaps:
    """The replacements made for one seam."""

    def __init__(self) -> None:
        self._undoers: list[Callable[[], bool]] = []

    def attribute(
        self, module: ModuleType, path: str, factory: Factory, *, by_name: bool = False
    ) -> None:
        """Replace `module.path` by `factory(stock)`; with `by_name`, where it was imported too."""
        stock = find(module, path)
        if _is_ours(stock):
            return
        wrapt.wrap_object(module, path, functools.partial(_marked, factory))
        ours = find(module, path)
        if by_name:
            _rebind(path, stock, ours)

        def undo() -> bool:
            parent, name, present = wrapt.resolve_path(module, path)
            if present is ours:
                wrapt.apply_patch(parent, name, stock)
            if by_name:
                _rebind(path, ours, stock)
            return present is ours or not _is_ours(present)

        self._undoers.append(undo)

    def item(self, mapping: MutableMapping[Any, Any], key: object, factory: Factory) -> None:
        stock = mapping[key]
        if _is_ours(stock):
            return
        ours = mapping[key] = _marked(factory, stock)

        def undo() -> bool:
            present = mapping.get(key)
            if present is ours:
                mapping[key] = stock
            return present is ours or not _is_ours(present)

        self._undoers.append(undo)

    def undo(self) -> None:
        """A wrapper of ours under someone else's stays, idle, until a later undo can reach it."""
        self._undoers = [undo for undo in reversed(self._undoers) if not _attempt(undo)][::-1]


def _attempt(undo: Callable[[], bool]) -> bool:
    try:
        return undo()
    except AttributeError:  # The target has been deleted since.
        return True


def _rebind(name: str, old: object, new: object) -> None:
    for module in list(sys.modules.values()):
        # Neither `isinstance` nor `vars`: they would make lazy modules load.
        if issubclass(type(module), ModuleType):
            namespace = ModuleType.__getattribute__(module, "__dict__")
            if namespace.get(name) is old:
                namespace[name] = new
