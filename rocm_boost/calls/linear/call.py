"""One intercepted call of a linear layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rocm_boost.calls import context
from rocm_boost.calls.linear.spec import LinearSpec
from rocm_boost.calls.reasons import BATCH_INVARIANT
from rocm_boost.calls.seeds import Seeds
from rocm_boost.calls.words import dtype_name
from rocm_boost.dispatch.call import Call
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.hardware import devices

HostsPath = Callable[[Tensor, Tensor, Tensor | None], str | None]
"""Says so if the host has a path of its own for a call, which no patch may then take."""


@dataclass(slots=True)
class LinearCall(Call):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    dispatcher: Dispatcher
    hosts_path: HostsPath

    def describe(self) -> LinearSpec:
        x, weight, bias = self.x, self.weight, self.bias
        reason = why_unsupported(x, weight, bias) or self.hosts_path(x, weight, bias)
        sizes = (0, 0, 0) if reason else (x.numel() // x.size(-1), weight.size(0), weight.size(1))
        about = (x.get_device(), x.dtype, sizes, bias is not None)
        return spec_of(self.dispatcher, *about, unsupported=reason)

    def stock(self) -> Tensor:
        return torch.nn.functional.linear(self.x, self.weight, self.bias)

    def inputs(self) -> tuple[Tensor, Tensor]:
        return self.x, self.weight

    def seeded(self, sizes: Mapping[str, int]) -> LinearCall:
        seeds, depth = Seeds(self.x.device), self.x.size(-1)
        return replace(
            self,
            x=seeds.with_rows(self.x.view(-1, depth), sizes["m"]),
            weight=seeds.like(self.weight, std=depth**-0.5),
            bias=None if self.bias is None else seeds.like(self.bias),
        )


def spec_of(
    dispatcher: Dispatcher,
    index: int,
    dtype: torch.dtype,
    sizes: tuple[int, int, int],
    bias: bool,
    *,
    unsupported: str | None = None,
) -> LinearSpec:
    if dispatcher.is_batch_invariant():  # The backend, and aiter's kernel, change with M.
        unsupported = BATCH_INVARIANT
    return LinearSpec(
        devices.get(index),
        dtype_name(dtype),
        *sizes,
        bias,
        dispatcher.site.forbids("aiter"),
        unsupported=unsupported,
    )


def why_unsupported(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    if x.ndim < 2 or weight.ndim != 2 or x.size(-1) != weight.size(1):
        return "operands of unsupported shapes"
    if bias is not None and bias.shape != weight.shape[:1]:
        return "a bias that is not one number for each column"
    if x.is_meta or x.numel() == 0 or weight.numel() == 0:
        return "no data"
    if weight.dtype != x.dtype or (bias is not None and bias.dtype != x.dtype):
        return "mixed dtypes"
    if context.autocast_dtype(x) not in (None, x.dtype):
        return "autocast to another dtype"
    if weight.device != x.device or (bias is not None and bias.device != x.device):
        return "mixed devices"
    if x.is_contiguous() and weight.is_contiguous() and (bias is None or bias.is_contiguous()):
        return None
    return "an operand is not contiguous"
