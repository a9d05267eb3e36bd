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


def empty_volume(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    """A new `[batch, channels, frames, height, width]` of the tensor's dtype and device."""
    order = torch.channels_last_3d if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=order)


def in_volume_order(volume: Tensor, channels_last: bool) -> Tensor:
    """With exactly the strides of `empty_volume`, copied only if it must be."""
    stored = volume.movedim(1, 4) if channels_last else volume
    # `contiguous` alone would leave the strides of dimensions of one as they are.
    stored = stored.contiguous().view(-1).view(stored.shape)
    return stored.movedim(4, 1) if channels_last else stored
