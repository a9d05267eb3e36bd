"""Replace a host's objects, all or none, and put back only what is still ours.

A patch that takes a call never makes the call beneath it. So where a tracing tool has wrapped the
host's function with wrapt, our wrapper goes under theirs, which still sees every call.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Collection, MutableMapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, Protocol

from rocm_boost import log

MARK = "_self_rocm_boost"
"""Set on our wrappers. wrapt keeps a name that starts with `_self_` on the proxy itself."""

Factory = Callable[[Any], Any]


class Moved(Exception):
    """The host's code is not what a site expects."""


class NoWrapt(Exception):
    pass


def _wrapt() -> Any:
    try:
        import wrapt  # Not before a host is patched: every ROCm process imports this module.
    except Exception as error:
        raise NoWrapt(f"cannot load wrapt: {log.summary(error)}") from None
    return wrapt


def find(module: ModuleType, path: str) -> Any:
    try:
        return _wrapt().resolve_path(module, path)[2]
    except AttributeError:
        raise Moved(f"{module.__name__} has no {path}") from None


def expect_function(
    module: ModuleType, function: Any, leading: Collection[str], known: Collection[str] = ()
) -> None:
    """Raise Moved unless the module's package wrote it, and it takes `leading`, then `known`.

    What someone has put in the function's place is their choice, and may compute anything.
    """
    while _is_wrapt_wrapper(function):
        function = function.__wrapped__
    name = getattr(function, "__name__", "the target")
    try:
        names = list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        raise Moved(f"{name} is no longer a function") from None
    if names[: len(leading)] != list(leading) or not set(names[len(leading) :]) <= set(known):
        raise Moved(f"{name} now takes ({', '.join(names)})")
    expected = (module.__name__.partition(".")[0], "contextlib", "rocm_boost", "torch")
    if (author := _author(function)) not in expected:
        raise Moved(f"{author} has put its own {name} there")


def _author(target: object) -> str:
    """The package that holds the code. `functools.wraps` disguises `__module__`."""
    if type(target) is FunctionType:
        return str(target.__globals__.get("__name__")).partition(".")[0]
    return type(target).__module__.partition(".")[0]


def _is_wrapt_wrapper(target: object) -> bool:
    return issubclass(type(target), _wrapt().FunctionWrapper)


class _Slot(NamedTuple):
    """A place that holds an object."""

    get: Callable[[], Any]
    put: Callable[[Any], object]


def _under_wrapt_wrappers(slot: _Slot) -> _Slot:
    while _is_wrapt_wrapper(wrapper := slot.get()):
        place = (wrapper, "__wrapped__")
        slot = _Slot(functools.partial(getattr, *place), functools.partial(setattr, *place))
    return slot


class Change(Protocol):
    """Something done to a host. Both methods are harmless to repeat."""

    def apply(self) -> object: ...

    def undo(self) -> bool:
        """Returns whether the host is as it was."""


class _Swap(NamedTuple):
    slot: _Slot
    stock: Any
    ours: Any
    imported_as: str | None

    def apply(self) -> bool:
        return self._replace_with(self.stock, self.ours)

    def undo(self) -> bool:
        return self._replace_with(self.ours, self.stock)

    def _replace_with(self, old: object, new: object) -> bool:
        """Put `new` wherever `old` is. Returns whether the slot then holds it."""
        if self.imported_as:
            _rebind(self.imported_as, old, new)
        try:
            slot = _under_wrapt_wrappers(self.slot)
            present = slot.get()
        except (AttributeError, KeyError):  # The target has been deleted since.
            return True
        if present is old:
            slot.put(new)
        return present is old or present is new


class Attribute(NamedTuple):
    """A plain replacement, for a site that every GPU program gets, and so must not load wrapt."""

    owner: object
    name: str
    stock: object
    ours: object

    def apply(self) -> None:
        if vars(self.owner).get(self.name) is self.stock:
            setattr(self.owner, self.name, self.ours)

    def undo(self) -> bool:
        if vars(self.owner).get(self.name) is self.ours:
            setattr(self.owner, self.name, self.stock)
        return vars(self.owner).get(self.name) is self.stock


class Swaps:
    """The changes to one module at one site. The host changes only in `apply`."""

    def __init__(self) -> None:
        self._changes: list[Change] = []

    def attribute(
        self,
        module: ModuleType,
        path: str,
        factory: Factory,
        *,
        by_name: bool = False,
        layer: str = "",
    ) -> None:
        """Replace `module.path` by `factory(stock)`; with `by_name`, where it was imported too.

        Nothing is wrapped twice in one `layer`, so a second site at the same object names its own.
        """
        find(module, path)
        wrapt = _wrapt()
        slot = _Slot(
            lambda: wrapt.resolve_path(module, path)[2],
            lambda value: wrapt.apply_patch(*wrapt.resolve_path(module, path)[:2], value),
        )
        mark = f"{MARK}_{layer}" if layer else MARK
        self._swap(slot, factory, path if by_name else None, mark)

    def item(self, mapping: MutableMapping[Any, Any], key: object, factory: Factory) -> None:
        slot = _Slot(lambda: mapping[key], functools.partial(mapping.__setitem__, key))
        self._swap(slot, factory, None, MARK)

    def add(self, change: Change) -> None:
        """For a change that is neither an attribute nor an item."""
        self._changes.append(change)

    def _swap(self, slot: _Slot, factory: Factory, imported_as: str | None, mark: str) -> None:
        stock = _under_wrapt_wrappers(slot).get()
        if getattr(stock, mark, None) is not True:
            ours = factory(stock)
            setattr(ours, mark, True)
            self.add(_Swap(slot, stock, ours, imported_as))

    def apply(self) -> None:
        try:
            for change in self._changes:
                change.apply()
        except BaseException:
            self.undo()
            raise

    def undo(self) -> bool:
        """False if someone else's wrapper holds ours, which then stays there and does nothing."""
        complete = True
        for change in reversed(self._changes):
            try:
                complete &= change.undo()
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
