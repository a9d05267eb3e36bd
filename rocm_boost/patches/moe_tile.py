"""Tiles for vLLM's fused MoE and its block-FP8 GEMM, whose defaults suit datacentre cards."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from rocm_boost.calls.experts.call import ExpertsCall
from rocm_boost.calls.experts.spec import FP8, INT4, UNQUANTISED, ExpertsSpec
from rocm_boost.calls.launch.block_fp8 import BlockFp8Spec
from rocm_boost.calls.launch.call import Launch, options
from rocm_boost.dispatch.patch import Example, Implementation, Objection, Patch, Values
from rocm_boost.hardware import architectures
from rocm_boost.patches._common import RDNA, STAGES, WARPS, WAVES_PER_EU, block, not_half, too_large
from rocm_boost.settings import Parameter
from rocm_boost.tuning.trial_call import Runner

_TIMED_LAYERS = ((128, 8, 1536, 2048), (128, 8, 2048, 768))
"""(experts, top_k, N, K) of Qwen3-30B-A3B's two products."""


EMULATES_FP8 = RDNA - architectures.members("RDNA 4")

_Product = ExpertsSpec | BlockFp8Spec


class Tiles(NamedTuple):
    """Rows of (block_m, block_n, block_k, group_m, warps). Few, since a starting server compiles
    them all. docs/patches.md says which were timed, and by whom."""

    decode: list[tuple[int, int, int, int, int]]
    prefill: list[tuple[int, int, int, int, int]]


EXPERT_TILES = {
    UNQUANTISED: Tiles(
        [(16, 32, 256, 1, 2), (16, 64, 256, 1, 4)], [(32, 128, 64, 4, 4), (64, 64, 64, 4, 4)]
    ),
    INT4: Tiles(
        [(16, 16, 64, 1, 2), (16, 32, 128, 1, 2)], [(32, 16, 64, 4, 2), (64, 32, 64, 4, 4)]
    ),
    FP8: Tiles(
        [(16, 128, 128, 1, 8), (16, 32, 128, 1, 2)], [(32, 128, 128, 4, 4), (64, 64, 128, 4, 4)]
    ),
}
DENSE_TILES = Tiles(
    [(32, 16, 128, 1, 4), (16, 32, 128, 1, 2)], [(64, 64, 128, 8, 4), (128, 64, 128, 8, 8)]
)
# Widening FP8 in software takes so much code that a step of 128 compiles for half a minute.
EMULATED_FP8_TILES = Tiles(
    [(16, 32, 32, 1, 2), (16, 64, 32, 1, 4)], [(32, 64, 32, 4, 4), (64, 64, 16, 4, 4)]
)


def _guard(spec: _Product) -> Objection:
    return spec.unsupported or not_half(spec.dtype)


def _upstream(spec: _Product) -> str | None:
    return "vLLM has a config file for this layer" if spec.from_table else None


def _rule(spec: ExpertsSpec) -> str | None:
    is_timed = (
        (spec.weights, spec.dtype) == (UNQUANTISED, "float16")
        and (spec.experts, spec.top_k, spec.n, spec.k) in _TIMED_LAYERS
        and spec.is_short
    )
    return None if is_timed else "the rule is for Qwen3-30B-A3B's decode steps in float16"


def _whole_steps(spec: _Product) -> int:
    """What `block_k` must divide. 0 if it may be anything."""
    if spec.weights == INT4:
        return spec.k  # The kernel loads these weights without a mask.
    return spec.group_size  # An FP8 kernel loads one scale for each step along K.


def _tiles(spec: _Product) -> Tiles:
    if spec.weights == FP8 and spec.device.arch in EMULATES_FP8:
        return EMULATED_FP8_TILES
    return DENSE_TILES if isinstance(spec, BlockFp8Spec) else EXPERT_TILES[spec.weights]


def _candidates(spec: _Product) -> list[Values]:
    tiles, whole = _tiles(spec), _whole_steps(spec)
    return [
        {
            "block_m": rows,
            "block_n": columns,
            "block_k": max(16, math.gcd(depth, whole)),
            "group_m": group,
            "warps": warps,
            "stages": 2,
            "waves_per_eu": 0,
        }
        for rows, columns, depth, group, warps in (tiles.decode if spec.is_short else tiles.prefill)
    ]


def _fits(spec: _Product, values: Values) -> Objection:
    rows, columns, depth = (int(values[f"block_{side}"]) for side in "mnk")
    if (whole := _whole_steps(spec)) % depth:
        return f"block_k={depth} does not divide {whole}"
    held = (rows + columns) * depth * max(1, int(values["stages"]) - 1)
    return too_large(spec.device, held // 2 if spec.weights == FP8 else held)


def _config(values: Values) -> dict[str, Any]:
    return {
        **{f"BLOCK_SIZE_{side.upper()}": values[f"block_{side}"] for side in "mnk"},
        "GROUP_SIZE_M": values["group_m"],
        **options(values["warps"], values["stages"], values["waves_per_eu"]),
    }


def _prepare_experts(spec: ExpertsSpec, values: Values) -> Runner:
    config = _config(values) | {"SPLIT_K": 1}

    def run(call: ExpertsCall) -> Any:
        return call.retiled(config)

    return run


def _prepare_dense(spec: BlockFp8Spec, values: Values) -> Runner:
    changes = _config(values)

    def run(launch: Launch) -> Any:
        return launch.changed(changes)

    return run


_QWEN = {"experts": 128, "top_k": 8, "hidden": 2048, "width": 768}
_SMALL = {"experts": 8, "top_k": 2, "hidden": 256, "width": 32}


def _experts(title: str, tokens: int, dtype: str = "bfloat16", **weights: Any) -> Example:
    return Example(
        f"Qwen3-30B-A3B, {title}, {tokens:,} token{'s' * (tokens > 1)}",
        "vllm_moe:experts",
        {"tokens": tokens, **_QWEN, **weights},
        small={"tokens": min(tokens, 41), **_SMALL},
        dtype=dtype,
    )


PATCH = Patch(
    "moe-tile",
    "Retiles fused MoE and the block-FP8 GEMM",
    (
        Implementation(
            ExpertsSpec,
            _guard,
            _candidates,
            _prepare_experts,
            gate=frozenset({"gfx1151"}),
            rule=_rule,
            upstream=_upstream,
            fits=_fits,
        ),
        Implementation(
            BlockFp8Spec, _guard, _candidates, _prepare_dense, upstream=_upstream, fits=_fits
        ),
    ),
    parameters=(
        block("block_m", "rows in a tile; for experts, at most as many as vLLM chose"),
        block("block_n", "columns in a tile"),
        block("block_k", "depth of a step; it must divide K for int4, and the group size for FP8"),
        Parameter("group_m", "tiles of rows that share weights in the cache", 1, 64, tile=True),
        WARPS,
        STAGES,
        WAVES_PER_EU,
    ),
    examples=(
        _experts("fp16", 1, "float16"),
        _experts("int4", 1, weights=INT4, group_size=128),
        _experts("int4", 1024, weights=INT4, group_size=128),
        _experts("FP8", 1024, weights=FP8, group_size=128),
        Example(
            "Qwen3-8B in FP8, 1 x 24576 x 4096",
            "vllm_moe:block_fp8",
            {"m": 1, "n": 24576, "k": 4096},
            small={"n": 136, "k": 256},
        ),
    ),
)
