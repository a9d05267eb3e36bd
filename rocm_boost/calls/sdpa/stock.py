"""Makes the stock call of SDPA, so that the site `torch.sdpa` does not decide it again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler

from rocm_boost.calls import torch_kernels
from rocm_boost.calls.context import is_unwatched

Sdpa = Callable[..., Tensor]

NAME = "scaled_dot_product_attention"
SDPA: Sdpa = getattr(torch._C._nn, NAME)
"""torch's own, whatever a program has put in `torch.nn.functional`."""
OP: Any = getattr(torch.ops.aten, NAME).default

below_the_site = torch_kernels.below(OP)

# Bound once: these run on every call, declined ones too.
_redispatch = OP._handle.redispatch_boxed
_GPU_KEYS, _CPU_KEYS = torch_kernels.GPU_KEYS, torch_kernels.CPU_KEYS
_python_kernels, _OVERRIDES = torch_kernels.python_kernels, torch_kernels.overrides_of(OP)

thread = torch_kernels.Thread()
kernels_of_ours: set[object] = set()
"""Empty unless `torch.sdpa` is installed."""


def has_programs_kernel() -> bool:
    """Whether the program has registered its own SDPA through `torch.library`."""
    return not _python_kernels.isdisjoint(_OVERRIDES)


def by_shortcut(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Tensor | None:
    """A host's stock call, without the trip through Python that our torch kernel would add.

    That skips all that lies above the kernel, so it returns None if anything there would act. The
    caller has seen that autocast is off, and that the query and key are plain, dense tensors.
    """
    keys = _GPU_KEYS if query.is_cuda else _CPU_KEYS if query.is_cpu else None
    if keys is None or profiler._is_profiler_enabled or not _python_kernels.isdisjoint(_OVERRIDES):
        return None
    # The dispatcher would take any value for these flags, where SDPA insists on a bool.
    if not (type(causal) is type(grouped) is bool and is_unwatched(value, mask)):
        return None
    try:
        # Each argument takes a while to convert, and torch fills in the defaults for nothing.
        if mask is None and not (dropout_p or causal):
            if scale is None and not grouped:
                return _redispatch(keys, query, key, value)  # type: ignore[no-any-return]
            return _redispatch(keys, query, key, value, scale=scale, enable_gqa=grouped)  # type: ignore[no-any-return]
        return _redispatch(  # type: ignore[no-any-return]
            keys, query, key, value, mask, dropout_p, causal, scale=scale, enable_gqa=grouped
        )
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return None  # SDPA itself words some errors differently, so let it raise this one.
