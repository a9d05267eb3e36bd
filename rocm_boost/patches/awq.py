"""AWQ layers on vLLM's own RDNA 4-bit kernel, which its other 4-bit formats already use."""

from __future__ import annotations

from operator import methodcaller

from rocm_boost.calls.awq import AwqSpec
from rocm_boost.dispatch.patch import Example, Implementation, Patch

PATCH = Patch(
    "awq",
    "Runs AWQ layers on vLLM's own RDNA 4-bit kernel",
    (
        # No gate: a card that was timed upstream may still have a build without that kernel's code.
        Implementation(
            AwqSpec,
            lambda spec: spec.unsupported,
            lambda _: [{}],
            lambda *_: methodcaller("converted"),
        ),
    ),
    examples=tuple(
        Example(
            f"Llama 3.1 8B's down projections, decode of {m}",
            "vllm_awq:layers",
            {"m": m, "n": 4096, "k": 14336, "group_size": 128, "count": 8},
            small={"n": 64, "k": 256, "count": 1},
            dtype="float16",
        )
        for m in (1, 16)
    ),
)
