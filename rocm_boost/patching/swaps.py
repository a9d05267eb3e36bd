"""Replace a host's objects through wrapt, all or none, and put back only what is still ours.

A patch that takes a call never makes the call beneath it. So our wrapper goes directly on the
host's function, under anyone else's, which then sees every call as it did without us.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Collection, MutableMapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import wrapt

from rocm_boost._hook import HOSTS
from rocm_boost.patching.records import Moved

MARK = "_self_rocm_boost"
"""Wrappers copy or forward attributes, so this shows through someone else's wrapper too.

wrapt keeps names that start with `_self_` on the proxy.
"""
_NATIVE = HOSTS | {"contextlib", "rocm_boost", "torch"}
"""The packages whose wrappers are a host's own doing, and ours."""

Factory = Callable[[Any], Any]


def find(module: ModuleType, path: str) -> Any:
    try:
        return wrapt.resolve_path(module, path)[2]
    except AttributeError:
        raise Moved(f"{module.__name__} has no {path}") from None


def expect_parameters(function: Any, leading: Collection[str], known: Collection[str] = ()) -> None:
    """Raise Moved unless this is the host's function, whose parameters are `leading`, then `known`.

    What someone has put in the function's place is their choice, and may compute anything.
    """
    while beneath := _beneath(function):
        function = beneath.get()
    name = getattr(function, "__name__", "the target")
    try:
        names = list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        raise Moved(f"{name} is no longer a function") from None
    if names[: len(leading)] != list(leading) or not set(names[len(leading) :]) <= set(known):
        raise Moved(f"{name} now takes ({', '.join(names)})")
    if (author := _author(function)) not in _NATIVE:
        raise Moved(f"{author} has put its own {name} there")


def _author(target: object) -> str:
    """The package that holds the code. `functools.wraps` disguises `__module__`."""
    if type(target) is FunctionType:
        return str(target.__globals__.get("__name__")).partition(".")[0]
    return type(target).__module__.partition(".")[0]


class _Slot(NamedTuple):
    """A place that holds an object."""

    get: Callable[[], Any]
    put: Callable[[Any], object]


def _beneath(wrapper: Any) -> _Slot | None:
    """Where someone else's wrapper keeps what it calls, if that can be told."""
    cells = []
    if type(wrapper) is FunctionType:
        if _author(wrapper) in _NATIVE or not hasattr(wrapper, "__wrapped__"):
            return None
        for cell in wrapper.__closure__ or ():
            with contextlib.suppress(ValueError):  # An empty cell.
                cells += [cell] if cell.cell_contents is wrapper.__wrapped__ else []
        if not cells:
            return None
    elif not issubclass(type(wrapper), wrapt.FunctionWrapper):
        return None

    def put(value: Any) -> None:
        wrapper.__wrapped__ = value
        for cell in cells:
            cell.cell_contents = value

    return _Slot(lambda: wrapper.__wrapped__, put)


def _lowest(slot: _Slot) -> _Slot:
    while beneath := _beneath(slot.get()):
        slot = beneath
    return slot


class _Swap(NamedTuple):
    slot: _Slot
    stock: Any
    ours: Any
    imported_as: str | None

    def turn(self, old: object, new: object) -> bool:
        """Put `new` wherever `old` is. Returns whether the slot then holds it."""
        if self.imported_as:
            _rebind(self.imported_as, old, new)
        try:
            slot = _lowest(self.slot)
            present = slot.get()
        except (AttributeError, KeyError):  # The target has been deleted since.
            return True
        if present is old:
            slot.put(new)
        return present is old or present is new


class Swaps:
    """The replacements for one module at one seam. The host changes only in `apply`."""

    def __init__(self) -> None:
        self._swaps: list[_Swap] = []

    def attribute(
        self, module: ModuleType, path: str, factory: Factory, *, by_name: bool = False
    ) -> None:
        """Replace `module.path` by `factory(stock)`; with `by_name`, where it was imported too."""
        find(module, path)
        slot = _Slot(
            lambda: wrapt.resolve_path(module, path)[2],
            lambda value: wrapt.apply_patch(*wrapt.resolve_path(module, path)[:2], value),
        )
        self._add(slot, factory, path if by_name else None)

    def item(self, mapping: MutableMapping[Any, Any], key: object, factory: Factory) -> None:
        slot = _Slot(lambda: mapping[key], functools.partial(mapping.__setitem__, key))
        self._add(slot, factory, None)

    def _add(self, slot: _Slot, factory: Factory, imported_as: str | None) -> None:
        stock = _lowest(slot).get()
        if getattr(stock, MARK, None) is not True:
            ours = factory(stock)
            setattr(ours, MARK, True)
            self._swaps.append(_Swap(slot, stock, ours, imported_as))

    def apply(self) -> None:
        try:
            for swap in self._swaps:
                swap.turn(swap.stock, swap.ours)
        except BaseException:
            self.undo()
            raise

    def undo(self) -> bool:
        """False if something that we cannot see through covers ours, which then stays, idle."""
        complete = True
        for swap in reversed(self._swaps):
            try:
                complete &= swap.turn(swap.ours, swap.stock)
            except Exception:  # The rest must still be put back.
                complete = False
        return complete


def _rebind(name: str, old: object, new: object) -> None:
    for module in list(sys.modules.values()):
        # Neither `isinstance` nor `vars`: they would make lazy modules load.
        if issubclass(type(module), ModuleType):
            namespace = ModuleType.__getattribute__(module, "__dict__")
            if namespace.get(name) is old:
                namespace[name] = new
