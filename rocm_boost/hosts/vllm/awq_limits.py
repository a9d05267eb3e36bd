"""Why an AWQ layer must keep vLLM's stock method. Each function returns None if it need not."""

from __future__ import annotations

import dataclasses
import os
import sys
from types import ModuleType
from typing import Any

from rocm_boost import installed
from rocm_boost.calls.reasons import first_of
from rocm_boost.settings import flag

KERNEL_MODULE = "vllm.model_executor.kernels.linear.mixed_precision.rdna_hybrid_w4a16"
NO_KERNEL = "this vLLM has no RDNA 4-bit kernel"
_KERNEL = "RDNAHybridW4A16LinearKernel"
# The others hand over weights that some process has prepared already, or may do.
_CHECKPOINT_LOADERS = frozenset(
    {"auto", "dummy", "fastsafetensors", "hf", "instanttensor", "mistral", "npcache", "pt"}
    | {"runai_streamer", "safetensors"}
)


def of_card(arch: str) -> str | None:
    if not arch.startswith(("gfx11", "gfx12")):
        return "vLLM's 4-bit kernel is only for gfx11 and gfx12"
    return None if installed.module_file(KERNEL_MODULE) else NO_KERNEL


def of_variables() -> str | None:
    disabled = os.environ.get("VLLM_DISABLED_KERNELS", "").split(",")
    return first_of(
        _KERNEL in disabled and f"VLLM_DISABLED_KERNELS names {_KERNEL}",
        # Converted weights can be larger, and the plan's key ignores ours.
        flag("VLLM_ENABLE_STARTUP_PLAN") and "VLLM_ENABLE_STARTUP_PLAN reuses a cache's size",
    )


def of_engine(engine: Any) -> str | None:
    """Given its `VllmConfig`."""
    if engine is None:
        return "a layer outside any engine"
    kernels, load_format = engine.kernel_config, str(engine.load_config.load_format)
    backends = getattr(kernels, "linear_backend_per_quant", None) or {}
    backend = backends.get("mixed_precision") or kernels.linear_backend
    keeps_dense = getattr(kernels, "rdna_hybrid_w4a16_prefill_dequant", None) == "enable"
    is_pooling = engine.model_config and engine.model_config.runner_type == "pooling"
    offload = engine.offload_config
    is_offloaded = offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size
    return first_of(
        is_pooling and "a pooling model, which never decodes",
        backend != "auto" and f"the user chose the linear backend {backend}",
        keeps_dense and "rdna_hybrid_w4a16_prefill_dequant would add a dense copy of each layer",
        load_format not in _CHECKPOINT_LOADERS and f"the load format {load_format}",
        engine.weight_transfer_config and "weights may arrive later, in the stock layout",
        engine.parallel_config.enable_elastic_ep and "new ranks copy weights from running ones",
        is_offloaded and "offloaded weights, which the trial does not time",
        engine.compilation_config.cache_dir and "a fixed cache_dir, which no cache key protects",
    )


def of_layer(host: ModuleType, config: Any, layer: Any) -> str | None:
    """Given the module `auto_awq`, and a layer that has no weights yet."""
    if not isinstance(layer, host.LinearBase):
        return "a quantised output head"
    k = getattr(layer, "input_size_per_partition", layer.input_size)
    n = getattr(layer, "output_size_per_partition", layer.output_size)
    wanted = {
        "full_weight_shape": (layer.input_size, layer.output_size),
        "partition_weight_shape": (k, n),
        "weight_type": config.quant_type,
        "act_type": layer.params_dtype,
        "group_size": config.group_size,
        "zero_points": config.zero_point,
    }
    if "has_g_idx" in (field.name for field in dataclasses.fields(host.MPLinearLayerConfig)):
        wanted["has_g_idx"] = False
    described = host.MPLinearLayerConfig(**wanted)
    kernel = getattr(sys.modules[KERNEL_MODULE], _KERNEL)
    is_pre_processed = getattr(host, "is_weights_pre_processed", lambda: False)
    objection = first_of(
        not config.zero_point and "no zero points",
        is_pre_processed() and "pre-processed weights",
        kernel.can_implement(described)[1],
        n % 8 and "columns that do not fill whole words",
        # Transposing a dimension of one keeps its stride, which the kernel's launcher then refuses.
        k == config.group_size and "a single group",
        # vLLM does not check this, and would fail at the first decode step.
        not hasattr(host.torch.ops._rocm_C, "wvSplitK_int4_g")
        and "this build of vLLM lacks wvSplitK_int4_g",
    )
    if objection or host.choose_mp_linear_kernel(described) is kernel:
        return objection
    return "vLLM would choose another kernel"
