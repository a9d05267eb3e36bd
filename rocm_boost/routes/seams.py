"""Where each host is patched."""

from __future__ import annotations

from rocm_boost.patching.records import Seam
from rocm_boost.routes import host_defaults

_ROUTES = "rocm_boost.routes"
# Hundreds of modules are searched for it, and only plain text is found quickly.
_CALLS_SDPA = r"scaled_dot_product_attention\("

DIFFUSERS_DISPATCH = Seam(
    "diffusers.dispatch",
    ("diffusers.models.attention_dispatch",),
    r"def _native_attention\(",
    f"{_ROUTES}.attention:at_native_backend",
)
DIFFUSERS_DIRECT = Seam(
    "diffusers.direct",
    ("diffusers.models.attention_processor",),
    _CALLS_SDPA,
    f"{_ROUTES}.attention:at_direct_calls",
    # The other backends in attention_dispatch are the user's own choice.
    further_modules=r"diffusers\.(models|pipelines)\.(?!attention_dispatch$).+",
)
TRANSFORMERS_SDPA = Seam(
    "transformers.sdpa",
    ("transformers.integrations.sdpa_attention",),
    _CALLS_SDPA,
    f"{_ROUTES}.attention:at_direct_calls",
    further_modules=r"transformers\.models\.\w+\.modeling_\w+",
)
VLLM_VISION_SDPA = Seam(
    "vllm.vision-sdpa",
    ("vllm.v1.attention.ops.vit_attn_wrappers",),
    _CALLS_SDPA,
    f"{_ROUTES}.attention:at_direct_calls",
    further_modules=r"vllm\.(model_executor\.)?models\..+",
    bypassed=host_defaults.vllm_vision_sdpa,
    eager_only=True,
)
SGLANG_SDPA = Seam(
    "sglang.sdpa",
    ("sglang.multimodal_gen.runtime.layers.attention.backends.sdpa",),
    _CALLS_SDPA,
    f"{_ROUTES}.attention:at_direct_calls",
    further_modules=(
        r"sglang\.(multimodal_gen\.runtime\.(layers|models)|kernels\.ops\.diffusion\.sites"
        r"|srt\.(layers\.attention|model_executor|models))\..+"
    ),
)
VLLM_ENCODER_PREFILL = Seam(
    "vllm.encoder-prefill",
    ("vllm.v1.attention.ops.triton_prefill_attention",),
    r"\b_fwd_kernel\[",
    f"{_ROUTES}.kernels:at_packed_prefill",
)
VLLM_TEXT_PREFILL = Seam(
    "vllm.text-prefill",
    ("vllm.v1.attention.ops.prefix_prefill",),
    r"\b_fwd_kernel\[",
    f"{_ROUTES}.kernels:at_text_prefill",
    bypassed=host_defaults.vllm_text_prefill,
)
VLLM_UNIFIED = Seam(
    "vllm.unified",
    ("vllm.v1.attention.ops.triton_unified_attention",),
    r"\bkernel_unified_attention(_2d)?\[",
    f"{_ROUTES}.kernels:at_unified_attention",
    bypassed=host_defaults.vllm_unified,
)
VLLM_W4A16 = Seam(
    "vllm.w4a16",
    ("vllm.model_executor.kernels.linear.mixed_precision.rdna_hybrid_w4a16",),
    r"\b_triton_w4a16_skinny_fmt_kernel\[",
    f"{_ROUTES}.kernels:at_w4a16",
    bypassed=host_defaults.vllm_w4a16,
)
SGLANG_VISION_PREFILL = Seam(
    "sglang.vision-prefill",
    (
        "sglang.kernels.ops.attention.prefill_attention",
        "sglang.srt.layers.attention.triton_ops.prefill_attention",
    ),
    r"\b_fwd_kernel\[",
    f"{_ROUTES}.kernels:at_packed_prefill",
    bypassed=host_defaults.sglang_vision_prefill,
)
SGLANG_LINEAR = Seam(
    "sglang.linear",
    ("sglang.multimodal_gen.runtime.layers.linear",),
    r"def apply_unquantized_linear\(|class UnquantizedLinearMethod\b",
    f"{_ROUTES}.linear:at_unquantized_linear",
)
SGLANG_TGEMM_VARIABLE = "SGLANG_USE_ROCM_AITER_TGEMM"
"""SGLang's own switch for that seam. Set either way, it is the user's choice."""

DIFFUSERS_ATTENTION = (DIFFUSERS_DISPATCH, DIFFUSERS_DIRECT)
NATIVE_ATTENTION = (*DIFFUSERS_ATTENTION, TRANSFORMERS_SDPA, VLLM_VISION_SDPA, SGLANG_SDPA)

PLUMBING = (
    Seam(
        "vllm.ray-variables",
        ("vllm.ray.ray_env",),
        r"def get_env_vars_to_copy\(",
        f"{_ROUTES}.vllm_workers:at_copied_variables",
    ),
    Seam(
        "vllm.ray-runtime",
        ("vllm.v1.executor.ray_executor_v2",),
        r"def _build_runtime_env\(",
        f"{_ROUTES}.vllm_workers:at_runtime_env",
    ),
    Seam(
        "vllm.worker-variables",
        ("vllm.utils.system_utils",),
        r"def update_environment_variables\(",
        f"{_ROUTES}.vllm_workers:at_arriving_variables",
    ),
    Seam(
        "vllm.memory-profiling",
        ("vllm.utils.mem_utils",),
        r"def memory_profiling\(",
        f"{_ROUTES}.vllm_workers:at_memory_profiling",
    ),
)
