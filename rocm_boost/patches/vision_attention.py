"""Fused attention at head dim 72, as in Qwen3-VL's vision tower, gives NaN on gfx1151.

The NaN depends on the data, so no probe can clear a build of it.
"""

from __future__ import annotations

from rocm_boost.calls.sdpa.spec import SdpaSpec
from rocm_boost.dispatch.patch import Example, Patch
from rocm_boost.patches._common import ROWS, not_half, unfused_repair


def _guard(spec: SdpaSpec) -> str | None:
    return "the head dim is not 72" if spec.head_dim != 72 else not_half(spec.dtype)


_TOWER = {"tokens": 3520, "heads": 16, "head_dim": 72}
_SMALL = {"tokens": 600, "heads": 2}

PATCH = Patch(
    "vision-attention",
    "Repairs NaN from fused attention at head dim 72",
    (unfused_repair(frozenset({"gfx1151"}), guard=_guard),),
    parameters=(ROWS,),
    examples=(
        Example("Qwen3-VL vision tower", "transformers:vision_attention", _TOWER, _SMALL),
        Example("vLLM vision SDPA", "vllm:vision_sdpa", _TOWER, _SMALL),
        Example("Diffusers, head dim 72", "diffusers:attention", _TOWER, _SMALL),
    ),
    repair=True,
)
