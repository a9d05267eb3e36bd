"""vLLM."""

from __future__ import annotations

from rocm_boost.dispatch.site import Host
from rocm_boost.hosts._common import sdpa_site
from rocm_boost.hosts.vllm import awq, block_fp8, defaults, kernels, moe, paged, scratch, workers
from rocm_boost.settings import flag

# vLLM caches compiled graphs without guards, so our op in one would outlive an uninstall. Its
# models that call SDPA themselves need no site either: `torch.sdpa` sees their eager calls.
VISION_SDPA = sdpa_site(
    "vllm.vision-sdpa",
    "vllm.v1.attention.ops.vit_attn_wrappers",
    bypassed=defaults.vision_sdpa,
    eager_only=True,
)

HOST = Host(
    "vllm",
    "vLLM",
    ("0.14.0", "0.35.0"),
    (
        VISION_SDPA,
        *kernels.SITES,
        *paged.SITES,
        scratch.SITE,
        *awq.SITES,
        *moe.SITES,
        block_fp8.SITE,
        *workers.SITES,
    ),
    is_batch_invariant=lambda: bool(flag("VLLM_BATCH_INVARIANT")),
)
