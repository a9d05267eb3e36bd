"""Fused attention on gfx11 and gfx1250 ends at head dim 256. VAEs and Gemma 4 use 384 or 512.

Some builds return garbage there, and the others build the whole score matrix.
"""

from __future__ import annotations

from rocm_boost.calls.sdpa.spec import SdpaSpec
from rocm_boost.dispatch.patch import Example, Patch
from rocm_boost.hardware import architectures
from rocm_boost.patches._common import ROWS, unfused_repair


def _guard(spec: SdpaSpec) -> str | None:
    return None if spec.head_dim > 256 else "the head dim is at most 256"


PATCH = Patch(
    "wide-heads",
    "Repairs attention with heads wider than 256, as in VAEs",
    (
        unfused_repair(
            architectures.members("RDNA 3", "RDNA 3.5", "RDNA 4m", "gfx1250"), guard=_guard
        ),
    ),
    parameters=(ROWS,),
    examples=(
        Example(
            "VAE decode, 1024x1024",
            "diffusers:vae_attention",
            {"side": 128, "channels": 512},
            small={"side": 24},
        ),
        Example(
            "torch's SDPA, as ComfyUI's VAE calls it",
            "torch:sdpa",
            {"tokens": 16384, "heads": 1, "head_dim": 512},
            small={"tokens": 576},
        ),
    ),
    repair=True,
)
