"""Random 4-bit weights in the layout of vLLM's RDNA kernel, with what they stand for."""

import torch

from rocm_boost.bench.workloads.inputs import Inputs
from rocm_boost.bench.workloads.vllm import _pack_nibbles
from rocm_boost.ops.dequantize import Int4Weight


def random_weight(n, k, group_size, dtype, zeros, device="cpu"):
    """The weight, and its float64 values. `zeros` is "packed", "plain" or "constant"."""
    inputs = Inputs(device, dtype)
    values, points = inputs.below(16, n, k), inputs.below(16, n, k // group_size)
    scales = inputs.normal(*points.shape, std=0.2 * k**-0.5)
    if zeros == "constant":
        stored, points = 7, torch.full_like(points, 7)
    elif zeros == "packed":
        stored = _pack_nibbles(points.T, range(8)).T.contiguous()
    else:
        stored = points.to(dtype)
    exact = (values.view(n, -1, group_size) - points[..., None]).double() * scales[..., None]
    packed = _pack_nibbles(values, (0, 2, 4, 6, 1, 3, 5, 7))
    return Int4Weight(packed, scales, stored), exact.view(n, k)
