"""Rotary embedding in one pass, where the host goes through several float32 temporaries."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rocm_boost.calls.rope.spec import RopeSpec
from rocm_boost.dispatch.patch import Example, Implementation, Patch, Values
from rocm_boost.patches._common import HALF, no_triton, off_without_triton
from rocm_boost.tuning import toolchain
from rocm_boost.tuning.trial_call import Runner

if TYPE_CHECKING:
    from torch import Tensor

    from rocm_boost.calls.rope.call import RopeCall

_MAX_HEAD_DIM = 1024
"""A program holds whole heads in its registers."""


def _guard(spec: RopeSpec) -> str | None:
    if spec.unsupported:
        return spec.unsupported
    if spec.dtype not in (*HALF, "float32"):
        return f"the input is {spec.dtype}"
    if spec.head_dim > _MAX_HEAD_DIM:
        return f"heads of {spec.head_dim}"
    return no_triton(spec.device)


def _prepare(spec: RopeSpec, values: Values) -> Runner:
    toolchain.require()
    from rocm_boost.ops.rope import rotate

    def run(call: RopeCall) -> Tensor:
        x, cos, sin, form = call.x, call.cos, call.sin, call.form
        if sin is not None and not cos.device == sin.device == x.device:
            cos, sin = cos.to(x.device), sin.to(x.device)  # Some models keep them on the CPU.
        return rotate(x, cos, sin, form.token_dim, form.halves)

    return run


PATCH = Patch(
    "rope",
    "Applies rotary embedding in one pass",
    (Implementation(RopeSpec, _guard, lambda _: [{}], _prepare, predict=off_without_triton),),
    examples=tuple(
        Example(
            f"{model}, {tokens:,} tokens",
            f"diffusers_rope:{workload}",
            {"tokens": tokens, "heads": 24, "head_dim": 128},
            small={"tokens": 20, "heads": 3},
        )
        for model, workload, tokens in (("FLUX", "shared", 4608), ("Qwen-Image", "qwen", 4096))
    ),
    own_kernel=True,
)
