"""A linear layer's matrix product, for operands of any size."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_boost.hardware.devices import kernel_target
from rocm_boost.ops.gemm_kernel import gemm_kernel
from rocm_boost.ops.launch import Launch, LaunchCache, check_operands, check_tile
from rocm_boost.ops.tiles import GemmTile, gemm_tiles

_launches = LaunchCache()


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, tile: GemmTile | None = None
) -> Tensor:
    """Like `torch.nn.functional.linear`: `[..., K]` times `[N, K]` transposed, plus `[N]`."""
    if torch.compiler.is_compiling():
        _check(x, weight, bias)
        result: Tensor = _linear_op(x, weight, bias, None if tile is None else list(tile))
        return result
    return _linear(x, weight, bias, tile)


def _check(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_operands(x=x, weight=weight, bias=bias)
    if x.ndim < 1 or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"expected x [..., K] and weight [N, K]: got {tuple(x.shape)} and {tuple(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have shape ({weight.shape[0]},), not {tuple(bias.shape)}")


def plan(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, tile: GemmTile) -> Launch:
    """The launch for checked, contiguous tensors; only the weight may have other strides."""
    block_m, block_n, block_k, group_m, warps, stages = tile
    check_tile(tile, (block_m, block_n, block_k), warps, stages)
    if group_m < 1:
        raise ValueError(f"{tile} needs a group_m of at least 1")
    n, k = weight.shape
    m = out.numel() // n
    w_row, w_column = weight.stride()
    wide = max(block_m * max(n, k), block_n * w_row + block_k * w_column) >= 2**30
    args = (
        x,
        weight,
        bias,
        out,
        m,
        n,
        k,
        w_row,
        w_column,
        wide,
        block_m,
        block_n,
        block_k,
        group_m,
    )
    programs = -(-m // block_m) * -(-n // block_n)
    return Launch(gemm_kernel, programs, args, {"num_warps": warps, "num_stages": stages})


def _empty_result(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], *weight.shape[:1]))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, tile: GemmTile | None) -> Tensor:
    out = _empty_result(x, weight)
    tensors = (x, weight, bias, out)
    if _launches.repeat(tile, tensors):
        return out
    _check(x, weight, bias)
    if out.numel():
        chosen = tile or gemm_tiles(kernel_target(x.get_device()))[0]
        bias = None if bias is None else bias.contiguous()
        # A strided x is copied: its strides can change with its rows, and each would recompile.
        _launches.run([plan(x.contiguous(), weight, bias, out, chosen)], tile, tensors)
    return out


@torch.library.custom_op("rocm_boost::triton_linear", mutates_args=())
def _linear_op(x: Tensor, weight: Tensor, bias: Tensor | None, tile: list[int] | None) -> Tensor:
    return _linear(x, weight, bias, GemmTile(*tile) if tile else None)


_linear_op.register_fake(_empty_result)
