"""Outputs in the layout of the stock call's, which a caller's `view` may rely on."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def laid_out_like(query: Tensor, output: Tensor) -> Tensor:
    """`output` with the strides of `torch.empty_like(query)`, copied only if it must be."""
    strides = torch.empty_like(query, device="meta").stride()
    pairs = zip(output.shape, output.stride(), strides, strict=True)
    if all(size == 1 or found == wanted for size, found, wanted in pairs):
        return output
    return torch.empty_like(query).copy_(output)


def zeros_with_strides_of(tensor: Tensor) -> Tensor:
    """Unlike `torch.zeros_like`, it keeps the gaps of a slice, since a kernel is told of them."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).zero_()


def volume_order(channels_last: bool) -> torch.memory_format:
    return torch.channels_last_3d if channels_last else torch.contiguous_format


def empty_volume(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    """A new `[batch, channels, frames, height, width]` of the tensor's dtype and device."""
    order = volume_order(channels_last)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=order)
