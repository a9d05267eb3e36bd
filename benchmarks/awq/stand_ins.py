"""Lets vLLM's RDNA 4-bit kernel run on an NVIDIA GPU. Import it before vLLM.

Its HIP half becomes a plain Triton kernel, so no timing of that half says anything of a Radeon.
"""

# Triton reads annotations as instructions to its compiler, so most arguments must have none.
# ruff: noqa: ANN001, ANN201

import torch
import triton
import triton.language as tl

from benchmarks.engine.stand_ins import IN_USE

SKINNY_GEMM = (
    "wvSplitK_int4_g(Tensor weight, Tensor x, Tensor scales, Tensor? zeros, Tensor? bias,"
    " int compute_units, int group_size) -> Tensor"
)


@triton.jit
def skinny_kernel(
    x,
    weight,
    scales,
    zeros,
    out,
    n,
    words,
    weight_stride,
    scale_stride,
    GROUP_WORDS: tl.constexpr,
):
    rows = tl.program_id(1) * 4 + tl.arange(0, 4)[:, None]
    total = tl.zeros([4, 128], tl.float32)
    for first in range(0, words, 128):
        word = first + tl.arange(0, 128)[None, :]
        inside, group = (rows < n) & (word < words), word // GROUP_WORDS
        bits = tl.load(weight + rows * weight_stride + word, inside, other=0)
        scale = tl.load(scales + rows * scale_stride + group, inside, other=0).to(tl.float32)
        if zeros is None:
            zero = 8
        else:
            zero = tl.load(zeros + rows // 8 * scale_stride + group, inside) >> rows % 8 * 4 & 15
        for column in tl.static_range(8):
            value = bits >> (column // 2 * 4 + column % 2 * 16) & 15
            place = (tl.program_id(0) * words + word) * 8 + column
            total += (value - zero) * scale * tl.load(x + place, word < words, other=0)
    tl.store(out + tl.program_id(0) * n + rows, tl.sum(total, 1, keep_dims=True), rows < n)


def skinny_gemm(weight, x, scales, zeros, bias, compute_units, group_size):
    packed, n = weight.view(torch.int32), len(weight)
    out = x.new_empty(len(x), n)
    sizes = (n, packed.size(1), packed.stride(0), scales.stride(0), group_size // 8)
    skinny_kernel[len(x), triton.cdiv(n, 4)](x, packed, scales, zeros, out, *sizes)
    return out if bias is None else out.add_(bias)


@triton.jit
def int4_pair_to_fp16x2(x):
    """vLLM writes this as one RDNA instruction."""
    return (x & 0x000F000F | 0x64006400).to(tl.uint32)


if IN_USE:
    library = torch.library.Library("_rocm_C", "FRAGMENT")
    library.define(SKINNY_GEMM)
    library.impl("wvSplitK_int4_g", skinny_gemm, "CUDA")

    from vllm.model_executor.kernels.linear.mixed_precision import rdna_hybrid_w4a16

    rdna_hybrid_w4a16._int4_pair_to_fp16x2 = int4_pair_to_fp16x2
