"""What surrounds a call in torch: autograd, autocast, and whoever is watching or tracing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

F = TypeVar("F", bound=Callable[..., Any])

# The restrictions: what can keep a call from being plain eager inference.
GRADIENTS = "gradients are on"
WATCHED = "a torch mode or tensor subclass is watching"
RECORDED = "a dispatch mode is recording, and would miss a Triton kernel"
TRACED = "a tracer or functorch transform is running"

PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})
_PLAIN_IN_EXPORT = PLAIN | {FakeTensor, FunctionalTensor}
_ModeKey = torch._C._TorchDispatchModeKey
_COMPILERS_MODES = (_ModeKey.FAKE, _ModeKey.FUNCTIONAL, _ModeKey.PROXY)
# Bound once: these run on every call, declined ones too.
_function_modes = torch._C._len_torch_function_stack
_mode_stack: Callable[[], list[object]] = torch.overrides._get_current_function_mode_stack
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing
_is_transformed = torch._C._are_functorch_transforms_active
_is_grad_enabled = torch.is_grad_enabled
is_any_autocast_on = torch._C._is_any_autocast_enabled


def traced_as_constant(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def outline(query: Tensor, key: Tensor) -> tuple[Any, ...]:
    """The sizes, dtype and device of an attention call."""
    return query.shape, key.shape, query.dtype, query.get_device()


def layout(tensor: Tensor | None) -> tuple[Any, ...] | None:
    """A tensor's part of a signature."""
    return None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


def is_unwatched(a: Tensor, b: Tensor | None) -> bool:
    """Whether no subclass, mode, tracer or transform would see an operation on these tensors."""
    if type(a) not in PLAIN or type(b) not in PLAIN:
        return False
    return not (_function_modes() or _dispatch_modes() or _is_jit_tracing() or _is_transformed())


def is_compiler_tracing(*arguments: object) -> bool:
    """For a kernel in torch's dispatcher: whether its call is traced, or is on wrapped tensors."""
    if _dispatch_modes() and any(map(torch._C._get_dispatch_mode, _COMPILERS_MODES)):
        return True
    return any(
        type(argument) not in PLAIN
        and isinstance(argument, Tensor)
        and torch._C._dispatch_keys(argument).has(torch._C.DispatchKey.Python)
        for argument in arguments
    )


def restriction(
    a: Tensor, b: Tensor | None = None, c: Tensor | None = None, d: Tensor | None = None
) -> str | None:
    """What keeps a call on these tensors from being plain eager inference, if anything does."""
    if type(a) not in PLAIN or type(b) not in PLAIN:
        return WATCHED
    if type(c) not in PLAIN or type(d) not in PLAIN:
        return WATCHED
    if _function_modes() and _has_foreign_mode():
        return WATCHED
    if _is_jit_tracing() or _is_transformed():
        return WATCHED if _dispatch_modes() else TRACED
    if forward_ad._current_level >= 0 or (_is_grad_enabled() and _any_requires_grad(a, b, c, d)):
        # Selective checkpointing is a dispatch mode, and refuses the repair's in-place steps.
        return WATCHED if _dispatch_modes() else GRADIENTS
    return RECORDED if _dispatch_modes() else None


def traced_restriction(*tensors: Tensor | None) -> str | None:
    """`restriction`, in terms that `torch.compile` can follow."""
    if _is_exporting():
        # Export brings modes and tensor types of its own.
        if any(not type(mode).__module__.startswith("torch.") for mode in _mode_stack()):
            return WATCHED
        if any(type(t) not in _PLAIN_IN_EXPORT for t in tensors if t is not None):
            return WATCHED
        return TRACED  # An exported program must run where this package is not installed.
    if _has_foreign_mode() or any(type(t) not in PLAIN for t in tensors if t is not None):
        return WATCHED
    if _is_tracing_a_transform():
        return TRACED
    if torch.is_grad_enabled() and any(t.requires_grad for t in tensors if t is not None):
        return GRADIENTS
    return None


@traced_as_constant
def _is_exporting() -> bool:
    """Asked outside the trace: some releases of Dynamo answer yes under `torch.compile` too."""
    return torch.compiler.is_exporting()


@traced_as_constant
def _is_tracing_a_transform() -> bool:
    """Asked outside the trace, which would record the question in the graph."""
    return _is_transformed()


def _any_requires_grad(a: Tensor, b: Tensor | None, c: Tensor | None, d: Tensor | None) -> bool:
    if a.requires_grad or (b is not None and b.requires_grad):
        return True
    return (c is not None and c.requires_grad) or (d is not None and d.requires_grad)


def _has_foreign_mode() -> bool:
    """`torch.set_default_device` is a mode too, but one that changes no result."""
    return any(not isinstance(mode, DeviceContext) for mode in _mode_stack())


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype that autocast would give this argument, or None if it is off for its device."""
    kind = tensor.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return None
    if not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor.dtype
    return torch.get_autocast_dtype(kind)


def as_autocast_would(tensor: Tensor) -> Tensor:
    return tensor.to(autocast_dtype(tensor) or tensor.dtype)


def last_size(tensor: Tensor) -> int:
    """The last dimension as a plain number, unseen by `torch.jit.trace`, which would warn."""
    state = torch._C._get_tracing_state()
    if state is None:
        return int(tensor.size(-1))
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        return int(tensor.size(-1))
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]
