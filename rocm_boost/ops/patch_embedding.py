"""A 3-D convolution whose kernel equals its stride, as a linear layer. Autograd can follow it."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_boost.ops.conv_geometry import Geometry
from rocm_boost.ops.layout import empty_volume


def embed_patches(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, channels_last: bool
) -> Tensor:
    frames, rows, columns = geometry.output_size(x.shape[2:], weight.shape[2:])
    depth, height, width = geometry.stride
    back, beside, along = geometry.padding
    if geometry.front or beside or along:
        x = torch.nn.functional.pad(x, (along, along, beside, beside, geometry.front, back))
    batch, matrix = x.size(0), weight.flatten(1)
    shape = (batch, weight.size(0), frames, rows, columns)
    # What is left over beyond the last whole patch is dropped, as a convolution drops it.
    x = x[:, :, : frames * depth, : rows * height, : columns * width]
    x = x.reshape(batch, x.size(1), frames, depth, rows, height, columns, width)
    if channels_last or batch >= frames * rows * columns:
        patches = x.permute(0, 2, 4, 6, 1, 3, 5, 7).flatten(4)
        result = torch.nn.functional.linear(patches, matrix, bias).movedim(4, 1)
    else:  # The same product transposed, which spares a large output a change of layout.
        patches = x.permute(0, 1, 3, 5, 7, 2, 4, 6).reshape(batch, matrix.size(1), -1)
        matrices = matrix.expand(batch, -1, -1)
        if bias is None:
            result = torch.bmm(matrices, patches)
        else:
            result = torch.baddbmm(bias[:, None], matrices, patches)
    # Not a view, since autograd forbids some things to be done to one in place.
    if channels_last:
        return empty_volume(result, shape, True).copy_(result)
    output: Tensor = torch.ops.aten._unsafe_view(result.contiguous().view(-1), shape)
    return output
