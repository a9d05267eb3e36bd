"""Gives a host's code a view of torch in which SDPA leads to a dispatcher.

`torch.sdpa` alone would miss compiled, traced and exported code, `vmap` and nested tensors. torch's
own function is never rebound: that makes `CausalBias` silently wrong and breaks `torch.jit.script`.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import re
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any, Optional
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import functional

from rocm_boost import installed, log
from rocm_boost.calls.sdpa.compiled import route_traced
from rocm_boost.calls.sdpa.eager import eager_route
from rocm_boost.calls.sdpa.stock import NAME, SDPA, Sdpa, kernels_of_ours, thread
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.hardware import devices
from rocm_boost.hardware.devices import Device
from rocm_boost.patching.module_view import module_view, with_global
from rocm_boost.patching.swaps import Moved, Swaps, find
from rocm_boost.state import process

_SPELLINGS = ("F", "nn.functional", "torch.nn.functional")
_set_through_a_view: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""Functions that a program put in SDPA's place through a view. They are never wrapped: a program
expects to read back what it set, and the original that it saved from the view is routed already."""


def routed_copy(dispatcher: Dispatcher, restriction: str | None, stock: Any) -> Callable[..., Any]:
    """One function of a host's, with its own code, reading our view where it says `torch`.

    `restriction` is why no speed-up may take its calls, if none may.
    """
    code = stock.__code__
    uses = {step.opname for step in dis.get_instructions(code) if step.argval == "torch"}
    if uses != {"LOAD_GLOBAL"} or NAME not in code.co_names:
        raise Moved(f"{stock.__name__} no longer calls torch's SDPA itself")
    view = _view(_wrapper(dispatcher, restriction), ("nn", "functional"), torch)
    return with_global(stock, "torch", view)


def route_module(
    module: ModuleType, swaps: Swaps, dispatcher: Dispatcher, *, eager_only: bool
) -> None:
    """A module that calls SDPA itself gets its own `F`, `nn` or `torch`, alike but for SDPA."""
    source, wrap = installed.source_of(module) or "", _wrapper(dispatcher, None, eager_only)
    # The pattern starts with plain text, which makes the search many times faster.
    call = rf"\.{NAME}\("
    used = [name for name in _SPELLINGS if re.search(rf"{call}(?<=[^\w.]{name}{call})", source)]
    paths = [name.split(".") for name in used if name.partition(".")[0] in vars(module)]
    is_imported_by_name = _unwrap(vars(module).get(NAME)) is SDPA
    if not (paths or is_imported_by_name):
        raise Moved(f"{module.__name__} does not call SDPA through a global")
    for name, *rest in paths:
        find(module, ".".join((name, *rest, NAME)))
        swaps.attribute(module, name, functools.partial(_view, wrap, rest))
    if is_imported_by_name:
        swaps.attribute(module, NAME, wrap)


def _view(wrap: Callable[[Sdpa], Sdpa], path: Sequence[str], real: ModuleType) -> ModuleType:
    if not path:
        return module_view(real, NAME, SDPA, wrap, _as_installed)
    child = getattr(real, path[0])
    view = _view(wrap, path[1:], child)
    return module_view(
        real,
        path[0],
        child,
        lambda found: view if found is child else found,
        lambda given: child if given is view else given,
    )


def _unwrap(function: Any) -> Any:
    # Not told by an attribute, which `functools.wraps` would copy to the program's own hook.
    is_ours = type(function) is FunctionType and function.__globals__ is globals()
    return function.__wrapped__ if is_ours else function


def _as_installed(function: Any) -> Any:
    """What to put in torch when the program sets SDPA through a view."""
    function = _unwrap(function)
    with contextlib.suppress(TypeError):  # Not every callable can be referred to weakly.
        _set_through_a_view[id(function)] = function
    return function


def _wrapper(
    dispatcher: Dispatcher, restriction: str | None, eager_only: bool = False
) -> Callable[[Sdpa], Sdpa]:
    """Makes the routed form of whatever is in SDPA's place.

    Each form is bound to one function, so a hook can save it as the original and call it. Only
    torch's own is kept: a program's may be a new closure for each request, with its tensors.
    """
    site, route = dispatcher.site.name, eager_route(dispatcher, restriction)
    is_compiling = torch.compiler.is_compiling

    def routed(function: Sdpa) -> Sdpa:
        def scaled_dot_product_attention(*args: Any, **kwargs: Any) -> Tensor:
            if is_compiling():
                output = None
                if not eager_only:
                    output = route_traced(site, restriction, function, *args, **kwargs)
                return function(*args, **kwargs) if output is None else output
            if functional.scaled_dot_product_attention is not function:
                _restore_torchs_own()
            output = route(function, *args, **kwargs)
            if output is not None:
                return output
            if not kernels_of_ours:
                return function(*args, **kwargs)
            before, thread.is_in_decided_call = thread.is_in_decided_call, True
            try:  # `thread.as_decided`, written out to spare a call.
                return function(*args, **kwargs)
            finally:
                thread.is_in_decided_call = before

        functools.update_wrapper(scaled_dot_product_attention, function, assigned=["__doc__"])
        scriptable = (
            functools.partial(_when_scripted, dispatcher) if function is SDPA else lambda: function
        )
        vars(scaled_dot_product_attention)["__prepare_scriptable__"] = scriptable
        return scaled_dot_product_attention

    own = routed(SDPA)

    def wrap(function: Sdpa) -> Sdpa:
        if function is SDPA:
            return own
        return function if id(function) in _set_through_a_view else routed(_unwrap(function))

    return wrap


def _restore_torchs_own() -> None:
    """If a program has put our wrapper in torch, having saved it from a view, unwrap it there."""
    found = functional.scaled_dot_product_attention
    if (meant := _unwrap(found)) is not found:
        functional.scaled_dot_product_attention = meant


def _when_scripted(dispatcher: Dispatcher) -> Sdpa:
    warn = functools.partial(_warn_of_unrepaired_script, dispatcher)
    if process.settings.arch or process.settings.enabled:
        warn([devices.get(devices.CPU)])
    if not process.settings.arch:
        devices.when_started(warn)
    return _scriptable_sdpa


def _warn_of_unrepaired_script(dispatcher: Dispatcher, gpus: list[Device]) -> None:
    # Scripted code calls SDPA through torch's dispatcher, so `torch.sdpa` repairs it.
    if not kernels_of_ours and (missed := dispatcher.repairs_for(gpus)):
        message = "torch.jit.script keeps torch's own attention; without %s, output may be wrong"
        log.warn_once("scripted", message, " and ".join(missed))


def _scriptable_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Optional[Tensor] = None,  # noqa: UP045 - TorchScript reads these annotations.
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Optional[float] = None,  # noqa: UP045
    enable_gqa: bool = False,
) -> Tensor:
    """What `torch.jit.script` compiles in the route's place: the stock call."""
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
