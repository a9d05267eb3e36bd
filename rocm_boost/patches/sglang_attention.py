"""SGLang picks aiter's attention on every AMD card, and on a Radeon its server then fails to start.

This is a load-time change: its site, in `hosts/`, does the work.
"""

from __future__ import annotations

from rocm_boost.dispatch.patch import Patch
from rocm_boost.patches._common import RDNA

PATCH = Patch(
    "sglang-attention",
    "Makes Triton SGLang's default attention",
    repair=True,
    rescue=True,
    gate=RDNA,
)
