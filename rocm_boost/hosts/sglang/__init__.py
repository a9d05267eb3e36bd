"""SGLang, with its diffusion runtime."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator

from rocm_boost import installed
from rocm_boost.calls.launch import packed_prefill
from rocm_boost.calls.launch.specs import PackedPrefillSpec
from rocm_boost.dispatch.site import Host, Site
from rocm_boost.hardware import architectures
from rocm_boost.hosts._common import capture_site, sdpa_site
from rocm_boost.hosts.sglang.default_attention import DEFAULT_ATTENTION
from rocm_boost.hosts.sglang.linear import LINEAR
from rocm_boost.hosts.sglang.rmsnorm import RMSNORM
from rocm_boost.hosts.sglang.variables import USE_AITER, USE_TGEMM
from rocm_boost.settings import flag
from rocm_boost.state import process
from rocm_boost.verdicts import TIP, Advice


def _vision_goes_to_aiter(arch: str) -> str | None:
    uses_aiter = arch.startswith(("gfx94", "gfx95", "gfx1")) and flag(USE_AITER)
    return f"{USE_AITER} sends vision towers to aiter" if uses_aiter else None


def _is_batch_invariant() -> bool:
    ops = sys.modules.get("sglang.srt.batch_invariant_ops")
    is_on = getattr(ops, "is_batch_invariant_mode_enabled", bool)
    return bool(flag("SGLANG_ENABLE_DETERMINISTIC_INFERENCE") or is_on())


def _advice(archs: set[str]) -> Iterator[Advice]:
    card = min(filter(architectures.is_rdna, archs - architectures.DISPLAY_ONLY), default=None)
    if card is None or not installed.folder("sglang"):
        return
    is_switched_off = process.dispatchers[DEFAULT_ATTENTION.name].is_switched_off
    if is_switched_off or not DEFAULT_ATTENTION.is_present():
        yield Advice(
            "sglang-attention",
            f"SGLang picks aiter's attention on every AMD GPU, and that can fail on {card}.",
            "If it does, pass `--attention-backend triton`.",
            TIP,
            "https://github.com/ROCm/TheRock/issues/7700",
        )


SDPA = sdpa_site(
    "sglang.sdpa",
    "sglang.multimodal_gen.runtime.layers.attention.backends.sdpa",
    further_modules=(
        r"sglang\.(multimodal_gen\.runtime\.(layers|models)|kernels\.ops\.diffusion\.sites"
        r"|srt\.(layers\.attention|model_executor|models))\..+"
    ),
)
VISION_PREFILL = Site(
    "sglang.vision-prefill",
    PackedPrefillSpec,
    (
        "sglang.kernels.ops.attention.prefill_attention",
        "sglang.srt.layers.attention.triton_ops.prefill_attention",
    ),
    packed_prefill.MARKER,
    functools.partial(
        packed_prefill.install, causal_fault="SGLang's causal path gives NaN with a narrow tile"
    ),
    bypassed=_vision_goes_to_aiter,
)
CAPTURES = (
    capture_site("sglang.graph-capture", "sglang.srt.distributed.parallel_state"),
    capture_site(
        "sglang.diffusion-capture", "sglang.multimodal_gen.runtime.distributed.group_coordinator"
    ),
)

HOST = Host(
    "sglang",
    "SGLang",
    ("0.5.12", "1.0.1"),
    (SDPA, VISION_PREFILL, LINEAR, DEFAULT_ATTENTION, RMSNORM, *CAPTURES),
    variables=(USE_AITER, USE_TGEMM),
    is_batch_invariant=_is_batch_invariant,
    backends=lambda: ["aiter"] if installed.has_aiter() else [],
    advice=_advice,
)
