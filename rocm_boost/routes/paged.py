"""A paged kernel is never told its longest query, so its launcher is wrapped to tell us."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch

from rocm_boost.patching.records import Moved
from rocm_boost.patching.router import Router
from rocm_boost.patching.swaps import Factory

_LONGEST_DECODE = 16
"""Speculative decoding verifies several tokens of a sequence in one step."""


class _Batch(threading.local):
    outline: tuple[Any, ...] | None = None
    """Of the prefill that this thread is about to launch. It starts with the longest query."""


_at_hand = _Batch()
outline_at_hand = functools.partial(getattr, _at_hand, "outline")


def longest_at_hand() -> int:
    longest: int = outline_at_hand()[0]
    return longest


def telling(launcher: Any, router: Router, longest: str, query: str, cache: str) -> Factory:
    """The last three are the names of the launcher's parameters."""
    parameters = list(inspect.signature(launcher).parameters)
    if missing := [name for name in (longest, query, cache) if name not in parameters]:
        raise Moved(f"{launcher.__name__} no longer takes {', '.join(missing)}")
    longest_at, query_at, cache_at = map(parameters.index, (longest, query, cache))
    plans, is_compiling = router.plans, torch.compiler.is_compiling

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
            if outline is None or outline in plans:
                return stock(*args, **kwargs)
            _at_hand.outline = outline
            try:
                return stock(*args, **kwargs)
            finally:
                _at_hand.outline = None

        return launch

    return wrap
