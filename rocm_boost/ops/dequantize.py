"""A product with 4-bit weights through the library's GEMM, dequantising a slab at a time."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from rocm_boost.ops.dequantize_kernel import dequantize_kernel
from rocm_boost.ops.launch import Launch, LaunchCache

_BLOCK_WORDS = 256
_SLAB_ALIGNMENT = 256
"""Rows. A slab then ends on the edge of the library's tiles."""
# vLLM found that rows a multiple of 2 KiB apart collide in RDNA 3's caches, and pads them so.
_COLLIDING_ELEMENTS, _PADDING_ELEMENTS = 1024, 64

_launches = LaunchCache()


class Int4Weight(NamedTuple):
    """[N, K], as `(value - zero point) * scale`. Each tensor's last stride is 1."""

    packed: Tensor
    """int32 [N, K / 8]. From its low bits, a word holds columns 0, 2, 4, 6, 1, 3, 5 and 7."""
    scales: Tensor
    """[N, groups], in the dtype of the result. A group is a whole number of words."""
    zeros: Tensor | int
    """Like `scales`; or int32 [N / 8, groups], with eight rows in order; or one for all."""


def dequantize(weight: Int4Weight, first_row: int, out: Tensor) -> Tensor:
    """Fill `out` with the weight's rows from `first_row` on."""
    packed, scales, zeros = weight
    each, zero = (zeros, 0) if isinstance(zeros, Tensor) else (None, zeros)
    tensors, settings = (packed, scales, each, out), (first_row, zero)
    if not _launches.repeat(settings, tensors):
        words = packed.size(1)
        strides = (0 if tensor is None else tensor.stride(0) for tensor in tensors)
        constants = (words // scales.size(1), zero, _BLOCK_WORDS)
        args = (*tensors, first_row, words, *strides, *constants)
        programs = len(out) * -(-words // _BLOCK_WORDS)
        launch = Launch(dequantize_kernel, programs, args, {"num_warps": 4})
        _launches.run([launch], settings, tensors)
    return out


def new_slab(weight: Int4Weight, max_bytes: int) -> Tensor:
    """Room for an equal share of the weight's rows. It has one row even if that is too many."""
    n, k = len(weight.packed), 8 * weight.packed.size(1)
    stride = k if k % _COLLIDING_ELEMENTS else k + _PADDING_ELEMENTS
    most = max(1, max_bytes // (stride * weight.scales.itemsize))
    step = _SLAB_ALIGNMENT if _SLAB_ALIGNMENT <= most < n else 1
    slabs = -(-n // (most // step * step))
    rows = -(-n // (slabs * step)) * step
    return weight.scales.new_empty(rows, stride)[:, :k]


def linear(x: Tensor, weight: Int4Weight, slab: Tensor, out: Tensor) -> None:
    """Write [M, K] `x` times the transposed weight into [M, N] `out`."""
    n, rows = len(weight.packed), len(slab)
    for first in range(0, n, rows):
        dense = dequantize(weight, first, slab if first + rows <= n else slab[: n - first])
        torch.mm(x, dense.T, out=out if rows == n else out[:, first : first + rows])
