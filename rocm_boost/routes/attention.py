"""The seams of native attention. Every host's calls meet in one route.

torch's own SDPA is never rebound: that makes `CausalBias` silently wrong and breaks
`torch.jit.script`. A host's code is given a view of torch instead, in which SDPA is routed.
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

from rocm_boost import installed, log, settings
from rocm_boost.hardware import devices
from rocm_boost.hardware.devices import Device
from rocm_boost.patching.records import Moved
from rocm_boost.patching.router import Router
from rocm_boost.patching.swaps import Swaps, expect_parameters, find
from rocm_boost.routes.attention_call import PARALLEL, SDPA, Sdpa
from rocm_boost.routes.attention_compiled import route_traced
from rocm_boost.routes.attention_eager import eager_route
from rocm_boost.routes.module_view import module_view

_NAME = "scaled_dot_product_attention"
_SPELLINGS = ("F", "nn.functional", "torch.nn.functional")
_BACKEND_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
_LATER_ARGUMENTS = ("enable_gqa", "return_lse", "_parallel_config")
_PARALLEL_STEPS = ("_native_attention_forward_op", "_native_attention_backward_op")
_set_through_a_view: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""Such a hook must read back as itself. The original that it saved there is routed already."""


def at_native_backend(module: ModuleType, swaps: Swaps, router: Router) -> None:
    """Diffusers' dispatcher. Its registry holds the function, so swapping the name gets no call."""
    backends = find(module, "_AttentionBackendRegistry._backends")
    native = find(module, "AttentionBackendName.NATIVE")
    if native not in backends:
        raise Moved("Diffusers has no native attention backend")
    expect_parameters(backends[native], _BACKEND_ARGUMENTS, _LATER_ARGUMENTS)
    swaps.item(backends, native, functools.partial(_routed_copy, router, None))
    for name in _PARALLEL_STEPS:
        if name in vars(module):
            swaps.attribute(module, name, functools.partial(_routed_copy, router, PARALLEL))


def _routed_copy(router: Router, restriction: str | None, stock: Any) -> Callable[..., Any]:
    """The host's own code, reading our view of torch where it says `torch`.

    The view cannot go in the module's `torch`: its other backends are the user's own choice.
    """
    code = stock.__code__
    uses = {step.opname for step in dis.get_instructions(code) if step.argval == "torch"}
    if uses != {"LOAD_GLOBAL"} or _NAME not in code.co_names:
        raise Moved(f"{stock.__name__} no longer calls torch's SDPA itself")
    # It stays after an undo, for whoever still holds the copy.
    alias = f"_rocm_boost_torch{stock.__name__}"
    stock.__globals__[alias] = _view(_wrapper(router, restriction), ("nn", "functional"), torch)
    code = code.replace(co_names=tuple(alias if n == "torch" else n for n in code.co_names))
    copy = FunctionType(code, stock.__globals__, None, stock.__defaults__, stock.__closure__)
    copy.__kwdefaults__ = stock.__kwdefaults__
    return functools.update_wrapper(copy, stock)


def at_direct_calls(module: ModuleType, swaps: Swaps, router: Router) -> None:
    """A module that calls SDPA itself gets its own `F`, `nn` or `torch`, alike but for SDPA."""
    source, wrap = installed.source_of(module) or "", _wrapper(router, None)
    # The pattern starts with plain text, which makes the search many times faster.
    call = rf"\.{_NAME}\("
    used = [name for name in _SPELLINGS if re.search(rf"{call}(?<=[^\w.]{name}{call})", source)]
    paths = [name.split(".") for name in used if name.partition(".")[0] in vars(module)]
    is_imported_by_name = _unwrap(vars(module).get(_NAME)) is SDPA
    if not (paths or is_imported_by_name):
        raise Moved(f"{module.__name__} does not call SDPA through a global")
    for name, *rest in paths:
        find(module, ".".join((name, *rest, _NAME)))
        swaps.attribute(module, name, functools.partial(_view, wrap, rest))
    if is_imported_by_name:
        swaps.attribute(module, _NAME, wrap)


def _view(wrap: Callable[[Sdpa], Sdpa], path: Sequence[str], real: ModuleType) -> ModuleType:
    if not path:
        return module_view(real, _NAME, wrap, _as_installed)
    child = getattr(real, path[0])
    view = _view(wrap, path[1:], child)
    return module_view(
        real,
        path[0],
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


def _wrapper(router: Router, restriction: str | None) -> Callable[[Sdpa], Sdpa]:
    """Makes the routed form of whatever is in SDPA's place.

    Each form is bound to one function, so a hook can save it as the original and call it. Only
    torch's own is kept: a program's may be a new closure for each request, with its tensors.
    """
    seam, route = router.seam.name, eager_route(router, restriction)
    is_compiling, eager_only = torch.compiler.is_compiling, router.seam.eager_only

    def routed(function: Sdpa) -> Sdpa:
        def scaled_dot_product_attention(*args: Any, **kwargs: Any) -> Tensor:
            output = None
            if not is_compiling():
                if functional.scaled_dot_product_attention is not function:
                    _restore_torchs_own()
                output = route(function, *args, **kwargs)
            elif not eager_only:
                output = route_traced(seam, restriction, function, *args, **kwargs)
            return function(*args, **kwargs) if output is None else output

        functools.update_wrapper(scaled_dot_product_attention, function, assigned=["__doc__"])
        scriptable = (
            functools.partial(_when_scripted, router) if function is SDPA else lambda: function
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
    """A program that saved SDPA from a view, and puts it back in torch, means what it stood for."""
    found = functional.scaled_dot_product_attention
    if (meant := _unwrap(found)) is not found:
        functional.scaled_dot_product_attention = meant


def _when_scripted(router: Router) -> Sdpa:
    warn = functools.partial(_warn_of_unrepaired_script, router)
    if settings.current.arch or settings.current.enabled:
        warn([devices.get(devices.CPU)])
    if not settings.current.arch:
        devices.when_started(warn)
    return _scriptable_sdpa


def _warn_of_unrepaired_script(router: Router, gpus: list[Device]) -> None:
    if missed := router.repairs_for(gpus):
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
