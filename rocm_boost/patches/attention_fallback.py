"""Attention in pieces, for the calls that would otherwise end the program.

RDNA 2 has no fused kernel, and on some builds the newer cards' kernel does not launch.
"""

from __future__ import annotations

from rocm_boost.calls.sdpa.spec import SdpaSpec
from rocm_boost.dispatch.patch import Example, Patch
from rocm_boost.hardware.architectures import EVERY_CARD
from rocm_boost.patches._common import ROWS, unfused_repair


def _rule(spec: SdpaSpec) -> str | None:
    is_needed = spec.cannot_launch or spec.oversized
    return None if is_needed else "the stock call is not expected to fail"


PATCH = Patch(
    "attention-fallback",
    "Runs attention in pieces where torch's cannot launch or fit",
    (unfused_repair(EVERY_CARD, rule=_rule),),
    parameters=(ROWS,),
    examples=(
        Example(
            "Qwen3, 4,096 tokens",
            "transformers:attention",
            {"tokens": 4096, "heads": 32, "kv_heads": 8, "head_dim": 128, "causal": True},
            small={"tokens": 600, "heads": 4, "kv_heads": 2},
        ),
    ),
    repair=True,
    rescue=True,
)
