"""The patches: one file for each name."""

from rocm_boost.patches import (
    aotriton,
    attention_fallback,
    attention_kernel,
    chunking,
    gemm,
    graph_warm_up,
    kv_layout,
    miopen,
    prefill_tile,
    trial_pause,
    unified_tile,
    vision_attention,
    w4a16_tile,
    wide_heads,
    worker_settings,
)

# Where several patches could take a call, the first one here does. Repairs always go first.
PATCHES = (
    vision_attention.PATCH,
    wide_heads.PATCH,
    attention_fallback.PATCH,
    attention_kernel.PATCH,
    chunking.PATCH,
    kv_layout.PATCH,
    prefill_tile.PATCH,
    unified_tile.PATCH,
    w4a16_tile.PATCH,
    gemm.PATCH,
    miopen.PATCH,
    aotriton.PATCH,
    worker_settings.PATCH,
    trial_pause.PATCH,
    graph_warm_up.PATCH,
)
