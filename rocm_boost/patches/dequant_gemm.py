"""Dequantise, then the library's GEMM: with many rows that can beat a fused 4-bit kernel."""

from __future__ import annotations

from rocm_boost.calls.launch.call import Launch
from rocm_boost.calls.launch.specs import W4a16Spec
from rocm_boost.dispatch.patch import Example, Implementation, Patch, Values
from rocm_boost.patches._common import (
    no_triton,
    not_half,
    off_without_triton,
    stock_if_out_of_memory,
)
from rocm_boost.settings import Parameter
from rocm_boost.tuning import toolchain
from rocm_boost.tuning.trial_call import Runner

_SCRATCH_MIB = 64
"""vLLM may have sized its cache before this patch won, so this must fit in the memory left over."""


def _guard(spec: W4a16Spec) -> str | None:
    if spec.unsupported:
        return spec.unsupported
    if spec.group_size <= 0 or spec.group_size % 8 or spec.k % spec.group_size:
        return f"groups of {spec.group_size} in a K of {spec.k}"
    if not (spec.m and spec.n and spec.k):
        return "an empty matrix"
    return not_half(spec.dtype) or no_triton(spec.device)


def _prepare(spec: W4a16Spec, values: Values) -> Runner:
    toolchain.require()
    from rocm_boost.ops import dequantize

    max_bytes = int(values["scratch_mib"]) * 2**20
    zeros = "zp_ptr" if spec.zero_points else "ZP_BIAS"

    def run(launch: Launch) -> None:
        x, out, *weights = launch.pick(("a_ptr", "c_ptr", "b_ptr", "scales_ptr", zeros))
        weight = dequantize.Int4Weight(*weights)
        dequantize.linear(x.detach(), weight, dequantize.new_slab(weight, max_bytes), out)

    return stock_if_out_of_memory(run)


PATCH = Patch(
    "dequant-gemm",
    "Dequantises 4-bit weights for the library's GEMM",
    (
        Implementation(
            W4a16Spec,
            _guard,
            lambda _: [{"scratch_mib": _SCRATCH_MIB}],
            _prepare,
            predict=off_without_triton,
        ),
    ),
    parameters=(Parameter("scratch_mib", "MiB of weights dequantised at a time", low=1),),
    examples=tuple(
        Example(
            f"Llama 3.1 8B in {kind}, 2048 x {n} x {k}",
            "vllm:w4a16",
            {"m": 2048, "n": n, "k": k, "group_size": 128, "zero_points": kind == "AWQ"},
            small={"m": 70, "n": 72, "k": 256},
            dtype="float16",
        )
        for kind, n, k in (("AWQ", 28672, 4096), ("AWQ", 4096, 14336), ("GPTQ", 6144, 4096))
    ),
    own_kernel=True,
)
