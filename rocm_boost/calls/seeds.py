"""Seeded random tensors in the layout of a program's own. They leave its random state alone."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

_MAX_PADDING = 8
"""A slice of a fused projection keeps its gaps. One of a whole cache would take as much memory."""
_ALIGNMENT = 16


class Seeds:
    def __init__(self, device: torch.device, *, keeps_gaps: bool = True) -> None:
        self._device = device
        self._padding = _MAX_PADDING if keeps_gaps else 1
        self._generator = torch.Generator(device).manual_seed(0)

    def like(self, tensor: Tensor, shape: Sequence[int] | None = None, std: float = 1.0) -> Tensor:
        """With the tensor's dtype, alignment and order of dimensions, and perhaps another shape."""
        shape = tuple(tensor.shape if shape is None else shape)
        strides = _strides(tensor, shape, self._padding)
        offset = int(tensor.storage_offset()) % _ALIGNMENT
        last = sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        values = torch.empty(offset + last + 1, dtype=tensor.dtype, device=self._device)
        if values.is_floating_point() and values.itemsize == 1:  # torch draws no numbers in FP8.
            wide = torch.empty_like(values, dtype=torch.float16)
            values.copy_(wide.normal_(std=std, generator=self._generator))
        elif values.is_floating_point():
            values.normal_(std=std, generator=self._generator)
        else:
            values.view(torch.uint8).random_(generator=self._generator)
            if values.dtype == torch.bool:
                values = values.view(torch.uint8) >= 64
        return values.as_strided(shape, strides, offset)

    def with_rows(self, tensor: Tensor, rows: int) -> Tensor:
        return self.like(tensor, (rows, *tensor.shape[1:]))

    def scales(self, tensor: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """Positive and far from zero, so that every row counts in a comparison."""
        return self.like(tensor, shape, std=0.5).abs_().add_(0.5)

    def queries(self, tensor: Tensor, rows: int, scale: float) -> Tensor:
        return self.like(tensor, (rows, *tensor.shape[1:]), query_std(scale, tensor.size(-1)))

    def integers(self, values: Iterable[int], like: Tensor) -> Tensor:
        return torch.tensor(list(values), dtype=like.dtype, device=self._device)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, device=self._device, generator=self._generator)


def query_std(scale: float | None, head_dim: int) -> float:
    """Keeps the scores near 1, as a model's are, whatever it multiplies them by."""
    return min(1.0, 1 / (abs(float(scale)) * head_dim**0.5)) if scale else 1.0


def _strides(tensor: Tensor, shape: Sequence[int], padding: int) -> list[int]:
    """The tensor's own, as far out as the first dimension whose size changes."""
    strides, extent, has_moved = list(tensor.stride()), 1, False
    # A dimension of one has no place in the order, so it goes outermost if it grows.
    for dim in sorted(range(tensor.ndim), key=lambda d: (tensor.shape[d] == 1, strides[d])):
        was_one = tensor.shape[dim] == 1
        if (was_one and shape[dim] == 1) or not (strides[dim] or was_one):
            continue
        if has_moved or was_one or strides[dim] > extent * padding:
            strides[dim], has_moved = extent, True
        has_moved |= shape[dim] != tensor.size(dim)
        extent = strides[dim] * shape[dim]
    return strides
