from rocm_boost.dispatch.patch import Patch

PATCH = Patch("moe-tile", "Retiles fused MoE and the block-FP8 GEMM")
