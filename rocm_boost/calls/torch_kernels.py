"""Kernels of ours in torch's dispatcher, for composite ops. They see every eager call.

They lie below autocast, function modes and `torch.jit.trace`, so those act first.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from rocm_boost.patching.swaps import Moved
from rocm_boost.state import process

T = TypeVar("T")
Kernel = Callable[..., Tensor]

_C: Any = torch._C
GPU_KEYS, CPU_KEYS = (_C.DispatchKeySet(key) for key in (_C.DispatchKey.CUDA, _C.DispatchKey.CPU))
_BACKEND_KEYS = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
_KEYS = ("CUDA", "CPU", "AutogradCUDA", "AutogradCPU", "Autograd", "CompositeImplicitAutograd", "")
python_kernels: set[str] = torch.library._impls
"""What programs have registered through `torch.library`."""


class Thread(threading.local):
    """Tells our kernel that a host's site has decided the call, so that it is not decided twice.

    Each op has its own: a program's replacement for one op may call another, which needs repair.
    """

    is_in_decided_call = False

    def as_decided(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call `function`, and let every call of the op that it makes pass our kernel untouched."""
        before, self.is_in_decided_call = self.is_in_decided_call, True
        try:
            return function(*args, **kwargs)
        finally:
            self.is_in_decided_call = before


class Registration:
    def __init__(self, op: Any, title: str, kernel: Kernel, applied: set[object]) -> None:
        """`applied` holds this op's registration while it is in force."""
        frames = _C._dynamo.eval_frame
        if not hasattr(frames, "set_code_exec_strategy"):
            raise Moved("this torch is too old to keep its compiler out of our kernel")
        # Between two graphs, Dynamo would take it for a function of the program's, and compile it.
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
        backends = {_C._dispatch_key_for_device("cuda")}
        if process.settings.arch or process.settings.enabled:
            backends.add("CPU")
        # Inference mode skips autograd's keys. A kernel under the backend's own key would serve
        # there too, but the compiler then keeps the op whole in its graphs, and in their caches.
        self._keys = [*(f"Autograd{backend}" for backend in backends), "BackendSelect"]
        self._op, self._kernel, self._applied, self._library = op, kernel, applied, None
        # `importlib.reload(torch)` installs the site anew, while the first kernel is still there.
        self._is_needed = not applied
        for key in (*backends, *self._keys) if self._is_needed else ():
            if _C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
                raise Moved(f"another library has registered its own {title} for {key}")

    def apply(self) -> None:
        if self._library is not None or not self._is_needed:
            return
        # Not `torch.library`, which may refuse a program's own kernel once it knows of ours.
        self._library = library = _C._dispatch_library("IMPL", "aten", "", __file__, 0)
        self._applied.add(self)
        for key in self._keys:
            library.impl(_name(self._op), key, self._kernel, False)

    def undo(self) -> bool:
        library: Any = self._library
        if library is not None:
            library.reset()
            self._op._dispatch_cache.clear()  # The compiler's dispatcher remembers our keys.
            self._applied.discard(self)
        self._library = None
        return True


def below(op: Any) -> Kernel:
    """The kernel that torch's dispatcher would have reached without ours."""
    redispatch = op._handle.redispatch_boxed

    def torchs_own(first: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if first.is_nested or not (first.is_cuda or first.is_cpu):
            keys = _C._dispatch_keys(first) & _BACKEND_KEYS
        else:
            keys = GPU_KEYS if first.is_cuda else CPU_KEYS
        return redispatch(keys, first, *args, **kwargs)  # type: ignore[no-any-return]

    return torchs_own


def overrides_of(op: Any) -> frozenset[str]:
    """The entries of `python_kernels` by which a program would replace the op."""
    return frozenset(f"aten/{_name(op)}/{key}" for key in _KEYS)


def _name(op: Any) -> str:
    return str(op.name()).removeprefix("aten::")
