"""A module's twin that differs in one attribute, for a host to hold in the module's place."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from rocm_boost.patching.swaps import MARK

_OWN = frozenset({MARK, "__dict__"})  # Dynamo looks in `__dict__` first, and would miss the view.


def module_view(
    real: ModuleType,
    name: str,
    usual: object,
    wrap: Callable[[Any], Any],
    unwrap: Callable[[Any], Any],
) -> ModuleType:
    """`real`, with its attribute `name` read through `wrap` and written through `unwrap`.

    `usual` is what the attribute nearly always holds. It is wrapped once, for speed.

    A star import hands the view to the program, so it keeps nothing of its own: every read and
    write goes to `real`. It is a module, as `torch.compile` and `torch.jit.script` require.
    """
    wrapped_usual = wrap(usual)

    class ModuleView(ModuleType):
        def __getattribute__(self, attribute: str) -> Any:
            if attribute == name:
                found = getattr(real, name)
                return wrapped_usual if found is usual else wrap(found)
            return (
                super().__getattribute__(attribute)
                if attribute in _OWN
                else getattr(real, attribute)
            )

        def __setattr__(self, attribute: str, value: Any) -> None:
            if attribute in _OWN:
                super().__setattr__(attribute, value)
            else:
                setattr(real, attribute, unwrap(value) if attribute == name else value)

        def __delattr__(self, attribute: str) -> None:
            delattr(real, attribute)

        def __dir__(self) -> list[str]:
            return dir(real)

    return ModuleView(real.__name__)


def with_global(function: Any, name: str, view: ModuleType) -> Callable[..., Any]:
    """A copy of the function, with its own code, that reads `view` where it says `name`."""
    # It stays after an undo, for whoever still holds the copy.
    alias = f"_rocm_boost_{name}{function.__name__}"
    function.__globals__[alias] = view
    code = function.__code__
    code = code.replace(co_names=tuple(alias if each == name else each for each in code.co_names))
    copy = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)
