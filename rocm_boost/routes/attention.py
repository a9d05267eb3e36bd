"""The seams of native attention. Every host's calls meet in one route.

torch's own SDPA is never rebound: that makes `CausalBias` silently wrong and breaks
`torch.jit.script`. The hosts' call sites are patched instead.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any, Optional

import torch
from torch import Tensor

from rocm_boost import installed, log, settings
from rocm_boost.hardware import devices
from rocm_boost.hardware.devices import Device
from rocm_boost.patching.records import Moved
from rocm_boost.patching.router import Router
from rocm_boost.patching.swaps import Swaps, expect_parameters, find
from rocm_boost.routes.attention_compiled import route_traced
from rocm_boost.routes.attention_eager import eager_route

_SDPA = "scaled_dot_product_attention"
_SPELLINGS = ("F", "nn.functional", "torch.nn.functional")
_BACKEND_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
_LATER_ARGUMENTS = ("enable_gqa", "return_lse", "_parallel_config")
_PARALLEL_BACKWARD = "_native_attention_backward_op"


def at_native_backend(module: ModuleType, swaps: Swaps, router: Router) -> None:
    """Diffusers' dispatcher. Its registry holds the function, so wrapping the name gets no call."""
    backends = find(module, "_AttentionBackendRegistry._backends")
    native = find(module, "AttentionBackendName.NATIVE")
    if native not in backends:
        raise Moved("Diffusers has no native attention backend")
    expect_parameters(backends[native], _BACKEND_ARGUMENTS, _LATER_ARGUMENTS)
    swaps.item(backends, native, functools.partial(_routed_backend, router))
    if _PARALLEL_BACKWARD in vars(module):
        swaps.attribute(module, _PARALLEL_BACKWARD, functools.partial(_routed_backward, router))


def _routed_backend(router: Router, stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    route = eager_route(router, token_major=True)
    traced = functools.partial(route_traced, router.seam.name, True)
    names, is_compiling = (*_BACKEND_ARGUMENTS, *_LATER_ARGUMENTS), torch.compiler.is_compiling

    @functools.wraps(stock)
    def native_attention(*args: Any, **kwargs: Any) -> Tensor:
        given = (dict(zip(names, args, strict=False)) | kwargs if args else kwargs).get
        query: Any = given("query")
        key, mask = given("key"), given("attn_mask")
        host_only = given("return_lse") or given("_parallel_config") is not None
        if mask is not None and _is_key_mask(mask, query, key):
            # Newer releases read this as one row for each batch entry, older ones for each query.
            host_only = host_only or 1 < query.size(0) == query.size(1)
            mask = mask[:, None, None]
        output: Tensor | None = (traced if is_compiling() else route)(
            functools.partial(stock, *args, **kwargs) if host_only else None,
            query,
            key,
            given("value"),
            mask,
            given("dropout_p", 0.0),
            given("is_causal", False),
            given("scale"),
            given("enable_gqa", False),
        )
        return stock(*args, **kwargs) if output is None else output

    return native_attention


def _is_key_mask(mask: Any, query: Any, key: Any) -> bool:
    if not isinstance(mask, Tensor) or mask.ndim != 2 or not query.ndim == key.ndim == 4:
        return False
    return bool(mask.size(0) == query.size(0) and mask.size(1) == key.size(1))


def _routed_backward(router: Router, stock: Callable[..., Any]) -> Callable[..., Any]:
    """Context parallelism runs SDPA again for its gradients, so a repair is needed there too."""
    seam, route = router.seam.name, eager_route(router, token_major=True)

    @functools.wraps(stock)
    def backward(ctx: Any, grad_out: Tensor, *args: Any, **kwargs: Any) -> Any:
        host_call = functools.partial(stock, ctx, grad_out, *args, **kwargs)
        # The gradient stands in for the inputs, which checkpointing lets only the host unpack.
        if torch.compiler.is_compiling():
            gradients = route_traced(seam, True, host_call, grad_out, grad_out, grad_out)
        else:
            gradients = route(host_call, grad_out, grad_out, grad_out)
        return host_call() if gradients is None else gradients

    return backward


def at_direct_calls(module: ModuleType, swaps: Swaps, router: Router) -> None:
    """A module that calls SDPA itself gets its own `F`, `nn` or `torch`, alike but for SDPA."""
    source = installed.source_of(module) or ""
    used = [name for name in _SPELLINGS if re.search(rf"(?<![\w.]){name}\.{_SDPA}\(", source)]
    paths = [name.split(".") for name in used if name.partition(".")[0] in vars(module)]
    if not paths:
        raise Moved(f"{module.__name__} does not call SDPA through a global")
    for name, *rest in paths:
        find(module, ".".join((name, *rest, _SDPA)))
        swaps.attribute(module, name, functools.partial(_forwarder, router, rest))


def _forwarder(router: Router, path: list[str], real: Any) -> ModuleType:
    """A module object, because `torch.compile` and `torch.jit.script` can see through one."""
    stand_in = ModuleType(real.__name__, real.__doc__)
    for name in ("__loader__", "__package__", "__spec__"):
        delattr(stand_in, name)
    # Looked up at each use, so that later changes to the real module show.
    vars(stand_in)["__getattr__"] = functools.partial(getattr, real)
    vars(stand_in)["__dir__"] = functools.partial(dir, real)
    if real is torch:  # Transformers asks it on every call, and a forwarded look-up is slow.
        vars(stand_in)["jit"] = torch.jit
    if path:
        setattr(stand_in, path[0], _forwarder(router, path[1:], getattr(real, path[0])))
    else:
        setattr(stand_in, _SDPA, _routed_sdpa(router, real))
    return stand_in


def _routed_sdpa(router: Router, functional: Any) -> Callable[..., Tensor]:
    seam, route = router.seam.name, eager_route(router, token_major=False)
    is_compiling = torch.compiler.is_compiling

    def scaled_dot_product_attention(*args: Any, **kwargs: Any) -> Tensor:
        if is_compiling():
            output = route_traced(seam, False, None, *args, **kwargs)
        else:
            output = route(None, *args, **kwargs)
        if output is None:
            output = functional.scaled_dot_product_attention(*args, **kwargs)
        return output

    def when_scripted() -> Callable[..., Tensor]:
        warn = functools.partial(_warn_of_unrepaired_script, router)
        if settings.current.arch or settings.current.enabled:
            warn([devices.get(devices.CPU)])
        if not settings.current.arch:
            devices.when_started(warn)
        return _scriptable_sdpa

    vars(scaled_dot_product_attention)["__prepare_scriptable__"] = when_scripted
    return scaled_dot_product_attention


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
