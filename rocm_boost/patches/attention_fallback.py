"""Attention in pieces, for the calls that would otherwise end the program.

RDNA 2 has no fused kernel, and on some builds the newer cards' kernel does not launch.
"""

from __future__ import annotations

from rocm_boost.hardware.architectures import EVERY_CARD
from rocm_boost.patches._common import ROWS, repair_sites
from rocm_boost.patching.records import Example, Patch
from rocm_boost.routes.facts import Attention


def _rule(call: Attention) -> str | None:
    is_needed = call.cannot_launch or call.oversized
    return None if is_needed else "the stock call is not expected to fail"


PATCH = Patch(
    "attention-fallback",
    "Runs attention in pieces where torch's cannot launch or fit",
    repair_sites(EVERY_CARD, rule=_rule),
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
