"""Fused attention at head dim 72, as in Qwen3-VL's vision tower, gives NaN on gfx1151.

The NaN depends on the data, so no probe can clear a build of it.
"""

from __future__ import annotations

from rocm_boost.patches._common import ROWS, not_half, repair_sites
from rocm_boost.patching.records import Example, Patch
from rocm_boost.routes.facts import Attention


def _guard(call: Attention) -> str | None:
    return "the head dim is not 72" if call.head_dim != 72 else not_half(call.dtype)


_TOWER = {"tokens": 3520, "heads": 16, "head_dim": 72}
_SMALL = {"tokens": 600, "heads": 2}

PATCH = Patch(
    "vision-attention",
    "Repairs NaN from fused attention at head dim 72",
    repair_sites(frozenset({"gfx1151"}), guard=_guard),
    parameters=(ROWS,),
    examples=(
        Example("Qwen3-VL vision tower", "transformers:vision_attention", _TOWER, _SMALL),
        Example("vLLM vision SDPA", "vllm:vision_sdpa", _TOWER, _SMALL),
        Example("Diffusers, head dim 72", "diffusers:attention", _TOWER, _SMALL),
    ),
    repair=True,
)
