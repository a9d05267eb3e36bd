"""Dequantises GGUF weights in one pass, where the host takes a dozen or more."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rocm_boost.calls.gguf.spec import GgufSpec
from rocm_boost.dispatch.patch import Example, Implementation, Patch, Values
from rocm_boost.patches._common import HALF, no_triton, off_without_triton
from rocm_boost.state import process
from rocm_boost.tuning import toolchain
from rocm_boost.tuning.trial_call import Runner

if TYPE_CHECKING:
    from rocm_boost.calls.gguf.call import GgufCall

_NAME = "gguf"
_CAPTURABLE = ("Q8_0", "BF16")
"""For other types the stock call copies from the CPU, so a trial could not capture it."""


def _guard(spec: GgufSpec) -> str | None:
    if spec.unsupported:
        return spec.unsupported
    if spec.dtype not in (*HALF, "float32"):
        return f"the layer computes in {spec.dtype}"
    needs_trial = _NAME not in process.settings.enabled
    if needs_trial and spec.replayed and spec.quant_type not in _CAPTURABLE:
        return f"the host's {spec.quant_type} cannot be captured in a graph"
    return no_triton(spec.device)


def _prepare(spec: GgufSpec, values: Values) -> Runner:
    toolchain.require()
    import torch

    from rocm_boost.ops.gguf import dequantize

    quant_type, dtype = spec.quant_type, getattr(torch, spec.dtype)

    def run(call: GgufCall) -> torch.Tensor:
        return dequantize(call.data, quant_type, dtype)

    return run


PATCH = Patch(
    _NAME,
    "Dequantises GGUF weights in one pass",
    (Implementation(GgufSpec, _guard, lambda _: [{}], _prepare, predict=off_without_triton),),
    examples=tuple(
        Example(
            f"FLUX in {quant_type}, 4608 x 12288 x 3072",
            "diffusers_gguf:linear",
            {"m": 4608, "n": 12288, "k": 3072, "quant_type": quant_type},
            small={"m": 5, "n": 24, "k": 256},
        )
        for quant_type in ("Q4_K", "Q5_K", "Q6_K", "Q8_0")
    ),
    own_kernel=True,
)
