"""A 3-D convolution as one 2-D convolution for each temporal tap. It needs no Triton."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from rocm_boost.ops.conv_geometry import Geometry
from rocm_boost.ops.layout import empty_volume

GROUP_ELEMENTS = 2**26
"""Frames are taken together up to so large an input or output, which bounds the float32 sums."""


def conv3d_by_taps(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, channels_last: bool
) -> Tensor:
    size = geometry.output_size(x.shape[2:], weight.shape[2:])
    out = empty_volume(x, (x.size(0), weight.size(0), *size), channels_last)
    # Strided views have crashed MIOpen's conv2d, so it gets contiguous tensors alone.
    frames, kernels = (tensor.movedim(2, 0).contiguous() for tensor in (x, weight))
    step = geometry.stride[0]
    stride, padding, dilation = (values[1:] for values in geometry[:3])
    # The sums are in float32, so that rounding does not grow with the taps.
    start = x.new_zeros(1, dtype=torch.float32) if bias is None else bias.float()
    most = max(1, GROUP_ELEMENTS // max(frames[0].numel(), out[:, :, 0].numel()))
    for first, count in _groups(geometry, size[0], len(frames), len(kernels), most):
        target, total = out.movedim(2, 0)[first : first + count], start.view(-1, 1, 1)
        taps = geometry.real_taps(first, len(frames), len(kernels))
        if not taps:
            target.copy_(total)
        for number, (tap, source) in enumerate(taps.items(), 1):
            images = frames[source::step][:count].flatten(0, 1).contiguous()
            part = torch.conv2d(images, kernels[tap], None, stride, padding, dilation)
            part = torch.unflatten(part, 0, (count, -1))
            total = torch.add(part, total, out=target if number == len(taps) else None)
    return out


def _groups(
    geometry: Geometry, out_frames: int, frames: int, depth: int, most: int
) -> Iterator[tuple[int, int]]:
    """The first and the count of each run of output frames that skip the same taps."""
    by_taps = itertools.groupby(
        range(out_frames), lambda frame: list(geometry.real_taps(frame, frames, depth))
    )
    for _, alike in by_taps:
        run = list(alike)
        for first in run[::most]:
            yield first, min(most, run[-1] + 1 - first)
