"""Workloads for vLLM's experts and its block-FP8 GEMM. They need none of its compiled ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocm_boost.bench.workloads import HostMissing, Job, require
from rocm_boost.bench.workloads.inputs import Inputs
from rocm_boost.calls.experts import routing
from rocm_boost.hardware import devices
from rocm_boost.patches.moe_tile import EMULATES_FP8

__all__ = ["block_fp8", "experts"]


class Operand(NamedTuple):
    values: Tensor
    exact: Callable[..., Tensor]
    """What one matrix of it stands for, in float64. A stack of them needs its index."""
    scales: Tensor | None = None
    zeros: Tensor | None = None


def experts(
    inputs: Inputs,
    *,
    tokens: int,
    experts: int,
    top_k: int,
    hidden: int,
    width: int,
    down: bool = False,
    weights: str = "unquantised",
    group_size: int = 0,
    zero_points: bool = False,
) -> Job:
    """A MoE layer's gate and up product, or with `down` its second. `width` is an expert's.

    `weights` may also be "int4" or "fp8". Without a `group_size`, FP8 has a scale for each row.
    """
    host = require("vllm.model_executor.layers.fused_moe.fused_moe", "dispatch_fused_moe_kernel")
    n, k = (hidden, width) if down else (2 * width, hidden)
    rows = inputs.normal(tokens * top_k if down else tokens, k)
    x, block_shape, scheme = Operand(rows, rows.double), None, None
    if weights == "int4":
        w = _int4(inputs, experts, n, k, group_size, zero_points=zero_points)
        block_shape, scheme = [0, group_size], "int4_w4a16"
    elif weights == "fp8":
        x = _fp8(inputs, rows.shape, (1, group_size or k))
        w = _fp8(inputs, (experts, n, k), (group_size or 1, group_size or k), k**-0.5)
        block_shape, scheme = [group_size] * 2 if group_size else None, "fp8_w8a8"
    else:
        w = _plain(inputs, experts, n, k)
    chosen = inputs.normal(tokens, experts).float().topk(top_k).indices
    shares = inputs.normal(tokens, top_k).float().softmax(1)
    out, packing = inputs.output(tokens, top_k, n), 2 if weights == "int4" else 1
    shapes = (experts, 2 * width, hidden // packing), (experts, hidden, width // packing)

    def config() -> Any:
        return host.try_get_optimal_moe_config(*shapes, top_k, scheme, tokens, block_shape)

    blocks = routing.aligned(chosen, experts, config()["BLOCK_SIZE_M"])
    flags = {
        "compute_type": getattr(host.tl, str(inputs.dtype).removeprefix("torch.")),
        "use_fp8_w8a8": weights == "fp8",
        "use_int8_w8a8": False,
        "use_int8_w8a16": False,
        "use_int4_w4a16": weights == "int4",
        "per_channel_quant": weights == "fp8" and not group_size,
        "block_shape": block_shape,
    }

    def run() -> Tensor:
        tensors = (x.values, w.values, out, x.scales, w.scales, w.zeros, shares, *blocks)
        host.dispatch_fused_moe_kernel(*tensors, down, 1 if down else top_k, config(), **flags)
        return out

    def expected() -> Tensor:
        exact = x.exact().view(tokens, -1, k).expand(tokens, top_k, k)
        result = exact.new_empty(out.shape)
        for index in set(chosen.flatten().tolist()):
            result[chosen == index] = exact[chosen == index] @ w.exact(index).T
        return result * shares[..., None] if down else result

    return Job(run, expected)


def block_fp8(inputs: Inputs, *, m: int, n: int, k: int, group_size: int = 128) -> Job:
    """The Triton GEMM of a dense FP8 layer: [m, k] by the transpose of [n, k]."""
    host = require(
        "vllm.model_executor.layers.quantization.utils.fp8_utils", "w8a8_triton_block_scaled_mm"
    )
    x = _fp8(inputs, (m, k), (1, group_size))
    w = _fp8(inputs, (n, k), (group_size, group_size), k**-0.5)
    arguments = (x.values, w.values, x.scales, w.scales, [group_size] * 2, inputs.dtype)
    return Job(
        lambda: host.w8a8_triton_block_scaled_mm(*arguments), lambda: x.exact() @ w.exact().T
    )


def _plain(inputs: Inputs, experts: int, n: int, k: int) -> Operand:
    values = inputs.normal(experts, n, k, std=k**-0.5)
    return Operand(values, lambda index: values[index].double())


def _fp8(
    inputs: Inputs, shape: tuple[int, ...], block: tuple[int, int], size: float = 1.0
) -> Operand:
    if (arch := devices.get(inputs.output(1).get_device()).real_arch) in EMULATES_FP8:
        raise HostMissing(f"vLLM's FP8 kernels are too slow to compile for {arch}")
    *stack, rows, columns = shape
    values = inputs.normal(*shape).to(require("vllm.platforms").current_platform.fp8_dtype())
    blocks = (*stack, -(-rows // block[0]), -(-columns // block[1]))
    scales = size * (0.5 + inputs.normal(*blocks).float().abs())

    def exact(*index: int) -> Tensor:
        spread = scales[index].repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        return values[index].double() * spread[:rows, :columns]

    return Operand(values, exact, scales)


def _int4(
    inputs: Inputs, experts: int, n: int, k: int, group_size: int, *, zero_points: bool
) -> Operand:
    """A byte holds two weights along K, or two zero points along N, the first in its low bits."""
    values = torch.stack([inputs.below(256, n, k // 2).byte() for _ in range(experts)])
    scales = inputs.normal(experts, n, k // group_size, std=0.2 * k**-0.5)
    zeros = inputs.below(256, experts, n // 2, k // group_size).byte() if zero_points else None

    def unpacked(packed: Tensor, dim: int) -> Tensor:
        return torch.stack([packed & 15, packed >> 4], dim + 1).flatten(dim, dim + 1).double()

    def exact(index: int) -> Tensor:
        groups = unpacked(values[index], 1).view(n, -1, group_size)
        groups -= 8 if zeros is None else unpacked(zeros[index], 0)[..., None]
        return (groups * scales[index, ..., None]).view(n, k)

    return Operand(values, exact, scales, zeros)
