"""Without aiter, SGLang borrows vLLM's fused RMSNorm, and passes it six arguments for its four.

This is a load-time change: its site, in `hosts/`, does the work.
"""

from __future__ import annotations

from rocm_boost.dispatch.patch import Patch
from rocm_boost.patches._common import RDNA

PATCH = Patch(
    "sglang-rmsnorm",
    "Repairs SGLang's RMSNorm without aiter",
    repair=True,
    rescue=True,
    gate=RDNA,
)
