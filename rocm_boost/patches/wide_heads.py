"""Fused attention on gfx11 and gfx1250 ends at head dim 256. VAEs and Gemma 4 use 384 or 512.

Some builds return garbage there, and the others build the whole score matrix.
"""

from __future__ import annotations

from rocm_boost.hardware import architectures
from rocm_boost.patches._common import ROWS, repair_sites
from rocm_boost.patching.records import Example, Patch
from rocm_boost.routes.facts import Attention


def _guard(call: Attention) -> str | None:
    return None if call.head_dim > 256 else "the head dim is at most 256"


PATCH = Patch(
    "wide-heads",
    "Repairs attention with heads wider than 256, as in VAEs",
    repair_sites(architectures.members("RDNA 3", "RDNA 3.5", "RDNA 4m", "gfx1250"), guard=_guard),
    parameters=(ROWS,),
    examples=(
        Example(
            "VAE decode, 1024x1024",
            "diffusers:vae_attention",
            {"side": 128, "channels": 512},
            small={"side": 24},
        ),
    ),
    repair=True,
)
