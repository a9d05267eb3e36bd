"""A paged kernel is never given its longest query, so we note that as its launcher is called."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.patching.swaps import Factory, Moved

_LONGEST_DECODE = 16
"""Speculative decoding verifies several tokens of a sequence in one step."""


class _Noted(threading.local):
    outline: tuple[Any, ...] | None = None
    """Of the prefill that this thread is about to launch. It starts with the longest query."""


_noted = _Noted()
noted_outline = functools.partial(getattr, _noted, "outline")


def noted_longest() -> int:
    longest: int = noted_outline()[0]
    return longest


def noting_outline(
    launcher: Any, dispatcher: Dispatcher, longest: str, query: str, cache: str
) -> Factory:
    """Makes the launcher's wrapper. The last three are the names of its parameters."""
    from torch.compiler import is_compiling

    parameters = list(inspect.signature(launcher).parameters)
    if missing := [name for name in (longest, query, cache) if name not in parameters]:
        raise Moved(f"{launcher.__name__} no longer takes {', '.join(missing)}")
    longest_at, query_at, cache_at = map(parameters.index, (longest, query, cache))
    declined = dispatcher.declined

    def wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def launch(*args: Any, **kwargs: Any) -> Any:
            given = len(args)
            tokens = args[longest_at] if longest_at < given else kwargs.get(longest)
            if is_compiling() or type(tokens) is not int or tokens <= _LONGEST_DECODE:
                return stock(*args, **kwargs)
            try:
                queries = args[query_at] if query_at < given else kwargs[query]
                keys = args[cache_at] if cache_at < given else kwargs[cache]
                outline = (tokens, queries.shape, keys.shape, queries.get_device())
            except (KeyError, AttributeError):
                outline = None  # The host will say what is wrong with its arguments.
            if outline is None or outline in declined:
                return stock(*args, **kwargs)
            _noted.outline = outline
            try:
                return stock(*args, **kwargs)
            finally:
                _noted.outline = None

        return launch

    return wrap
