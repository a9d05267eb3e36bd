"""From an eager call of a host's rotary embedding to the dispatcher."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rocm_boost.calls import context
from rocm_boost.calls.rope.call import RopeCall
from rocm_boost.calls.rope.form import Form, form_of
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.tuning.conditions import is_replayed

Route = Callable[[Tensor, Any, tuple[Any, ...], dict[str, Any]], Tensor | None]
"""Takes the input, its tables and the further arguments. None leaves it to the stock call."""

_UNKNOWN = "it is not a rotation that our kernel makes"
_LAZY = "a tensor is a conjugated or negated view"


def eager_route(stock: Callable[..., Tensor], dispatcher: Dispatcher) -> Route:
    plan_for, restriction_of = dispatcher.plan_for, context.restriction

    @functools.lru_cache(64)
    def form_for(
        args: Any, named: Any, dtype: torch.dtype, ndim: int, is_complex: bool
    ) -> Form | str:
        def function(x: Tensor, tables: Any) -> Tensor:
            return stock(x, tables, *args, **dict(named))

        return (ndim in (2, 3) and form_of(function, dtype, ndim, is_complex)) or _UNKNOWN

    def route(
        x: Tensor, tables: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tensor | None:
        try:
            cos, sin = tables if type(tables) in (tuple, list) else (tables, None)
            form = (
                restriction_of(x, cos, sin)
                or (_is_lazy(x, cos, sin) and _LAZY)
                or form_for(args, tuple(kwargs.items()), x.dtype, cos.ndim, sin is None)
            )
            if isinstance(form, str):
                dispatcher.decline_all(form)
                return None
            signature = (form, *map(context.layout, (x, cos, sin)), is_replayed())
        except (AttributeError, RuntimeError, TypeError, ValueError):
            return None  # Not tensors that we know. The stock call copes, or says why not.
        call = RopeCall(x, cos, sin, form)
        plan = plan_for(call, signature)
        return None if plan is None else plan(call)  # type: ignore[no-any-return,unused-ignore]

    return route


def _is_lazy(x: Tensor, cos: Tensor, sin: Tensor | None) -> bool:
    """Whether a tensor's memory holds other numbers than it shows."""
    return x.is_neg() or (cos.is_conj() if sin is None else cos.is_neg() or sin.is_neg())
