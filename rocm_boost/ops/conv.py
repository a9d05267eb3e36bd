"""A 3-D convolution that reads its input where it lies, with no workspace."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rocm_boost.hardware.devices import kernel_target
from rocm_boost.ops import conv_tiles
from rocm_boost.ops.conv_geometry import MAX_AREA, Geometry, triple
from rocm_boost.ops.conv_kernel import conv_kernel
from rocm_boost.ops.conv_tiles import ConvTile
from rocm_boost.ops.launch import DTYPES, Launch, LaunchCache, check_operands, check_tile
from rocm_boost.ops.layout import empty_volume
from rocm_boost.ops.precision import convolutions_allow_tf32

_DTYPES = (*DTYPES, torch.float32)
_VECTOR_BYTES = (16, 4)
"""The widths of load that are compiled for, beside single elements. Each is one more variant."""
_launches = LaunchCache()


def conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    *,
    causal_padding: int = 0,
    channels_last: bool = False,
    tile: ConvTile | None = None,
) -> Tensor:
    """Like `torch.nn.functional.conv3d`, on a batch and with one group.

    `causal_padding` adds frames of zeros in front. `channels_last` lays the output out that way.
    """
    if isinstance(padding, str):
        raise ValueError(f"padding must be one number or three, not {padding!r}")
    geometry = Geometry(triple(stride), triple(padding), triple(dilation), causal_padding)
    if torch.compiler.is_compiling():
        check_operands(_DTYPES, x=x, weight=weight, bias=bias)
        options = (causal_padding, channels_last, None if tile is None else list(tile))
        result: Tensor = _conv3d_op(x, weight, bias, *map(list, geometry[:3]), *options)
        return result
    return convolve(x, weight, bias, geometry, channels_last, tile)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    channels_last: bool,
    tile: ConvTile | None,
) -> Tensor:
    check_operands(_DTYPES, x=x, weight=weight, bias=bias)
    shape = _checked_shape(x.shape, weight.shape, None if bias is None else bias.shape, geometry)
    out, kernel = empty_volume(x, shape, channels_last), weight.shape[2:]
    if not shape[0]:
        return out
    split = x.dtype == torch.float32 and convolutions_allow_tf32()
    if tile is None:
        product = conv_tiles.product(str(x.dtype).removeprefix("torch."), split)
        target = kernel_target(x.get_device())
        tile = conv_tiles.conv_tiles(target, product, shape[1], geometry.is_folded(kernel))[0]
    _check_tile(tile)
    # A kernel reads memory, and would miss the sign of a view such as `z.conj().imag`.
    bias = None if bias is None else bias.contiguous().resolve_neg()
    tensors = (x.resolve_neg(), pack(weight.resolve_neg(), tile, split=split), bias, out)
    if not _launches.repeat((geometry, tile), tensors):
        _launches.run([plan(*tensors, kernel, geometry, tile)], (geometry, tile), tensors)
    return out


@functools.lru_cache(1024)
def _checked_shape(
    x: torch.Size, weight: torch.Size, bias: torch.Size | None, geometry: Geometry
) -> tuple[int, ...]:
    if cause := geometry.why_invalid(x, weight):
        raise ValueError(cause)
    if bias is not None and bias != weight[:1]:
        raise ValueError(f"bias must have shape ({weight[0]},), not {tuple(bias)}")
    size = geometry.output_size(x[2:], weight[2:])
    if max(x[3], size[1]) * max(x[4], size[2]) > MAX_AREA:
        raise ValueError(f"one frame may have at most {MAX_AREA:,} positions")
    return (x[0], weight[0], *size)


@functools.lru_cache(64)
def _check_tile(tile: ConvTile) -> None:
    check_tile(tile, tile[:3], tile.warps, tile.stages)


def pack(weight: Tensor, tile: ConvTile, *, split: bool) -> Tensor:
    """The weights in the order in which the kernel reads them, in whole blocks.

    It is made anew for each call, since offloading and LoRA change weights where they lie.
    """
    outputs, channels, *kernel = weight.shape
    spare = (0, -channels % tile.block_k, 0, -outputs % tile.block_n)
    if any(spare):
        weight = torch.nn.functional.pad(weight, (0,) * 6 + spare)
    blocks = (-(-outputs // tile.block_n), tile.block_n, -1, tile.block_k, *kernel)
    ordered = weight.view(blocks).permute(0, 4, 2, 5, 6, 1, 3)
    if not split:
        return ordered.contiguous()
    packed = weight.new_empty((*ordered.shape[:5], 2, *ordered.shape[5:]), dtype=torch.bfloat16)
    high, low = packed.unbind(5)
    torch.sub(ordered, high.copy_(ordered), out=low)
    return packed


def plan(
    x: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    out: Tensor,
    kernel: Sequence[int],
    geometry: Geometry,
    tile: ConvTile,
) -> Launch:
    """The launch for checked tensors. `x` may have any strides."""
    batch, channels, frames, height, width = x.shape
    _, out_channels, out_frames, out_height, out_width = out.shape
    stride, padding, dilation, _ = geometry
    folded = geometry.is_folded(kernel)
    strides = [step if size > 1 else 0 for size, step in zip(x.shape, x.stride(), strict=True)]
    channels_last = strides[1] == 1
    loads_rows = strides[4] == 1 and (folded or (kernel[2], stride[2], padding[2]) == (1, 1, 0))
    align = _alignment(x, strides, 1 if channels_last else 4) if channels_last or loads_rows else 1
    run = 1 if channels_last else align
    overlap = -(-2 * dilation[2] // run) * run if folded else 0
    positions = out_height * (width if folded else out_width) + (overlap if padding[2] else 0)
    m_blocks = -(-positions // (tile.block_m - overlap))
    rows, columns = height + 2 * padding[1] + tile.block_m * stride[1], width + 2 * padding[2]
    reach = tile.block_k * strides[1] + rows * strides[3] + columns * strides[4]
    args = (
        *(x, packed, bias, out),
        *(channels * run // align, frames, height, width // run, geometry.front),
        *(out_channels, out_frames, out_height, out_width),
        *(step // align for step in strides),
        *(tuple(kernel), stride, (0, *padding[1:]), dilation),
        *(channels_last, not out.is_contiguous(), align, folded, overlap),
        packed.dtype != x.dtype,
        reach * x.itemsize >= 2**31,
        *tile[:3],
    )
    programs = batch * m_blocks * out_frames * -(-out_channels // tile.block_n)
    return Launch(conv_kernel, programs, args, {"num_warps": tile.warps, "num_stages": tile.stages})


def _alignment(x: Tensor, strides: Sequence[int], inner: int) -> int:
    """The elements that one load can take along dimension `inner`."""
    common = math.gcd(x.size(inner), *strides[:inner], *strides[inner + 1 :]) * x.itemsize
    widths = _VECTOR_BYTES if x.data_ptr() % 16 == 0 else ()  # Triton knows no finer alignment.
    return next((width // x.itemsize for width in widths if common % width == 0), 1)


@torch.library.custom_op("rocm_boost::triton_conv3d", mutates_args=())
def _conv3d_op(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    causal_padding: int,
    channels_last: bool,
    tile: list[int] | None,
) -> Tensor:
    geometry = Geometry(tuple(stride), tuple(padding), tuple(dilation), causal_padding)
    return convolve(x, weight, bias, geometry, channels_last, ConvTile(*tile) if tile else None)


@_conv3d_op.register_fake
def _empty_result(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    causal_padding: int,
    channels_last: bool,
    tile: list[int] | None,
) -> Tensor:
    geometry = Geometry(tuple(stride), tuple(padding), tuple(dilation), causal_padding)
    if cause := geometry.why_invalid(x.shape, weight.shape):
        raise ValueError(cause)
    size = geometry.output_size(x.shape[2:], weight.shape[2:])
    return empty_volume(x, (x.size(0), weight.size(0), *size), channels_last)
