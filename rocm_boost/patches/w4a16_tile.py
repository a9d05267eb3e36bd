"""Prefill tiles for vLLM's 4-bit GEMM, which vLLM has tuned for only a few cards."""

from __future__ import annotations

import math
from typing import Any

from rocm_boost.calls.launch.call import Launch, options
from rocm_boost.calls.launch.specs import W4a16Spec
from rocm_boost.dispatch.patch import Example, Implementation, Limit, Objection, Patch, Values
from rocm_boost.patches._common import (
    HOSTS_OWN_TILE,
    STAGES,
    WARPS,
    WAVES_PER_EU,
    at_least,
    at_most,
    block,
    not_half,
    too_large,
)
from rocm_boost.tuning.trial_call import Runner

_TIMED_LAYERS = ((19456, 2560), (2560, 9728), (6144, 2560), (2560, 4096))
"""(N, K) of Qwen3-VL-4B's layers."""
# The first was timed on gfx1150, with Triton's own two stages. The others are untimed here, and
# follow what vLLM chose for prefill on gfx1151 and gfx1201.
TILES: list[Values] = [
    {"block_m": m, "block_n": n, "block_k": 64, "warps": warps, "stages": 2, "waves_per_eu": 0}
    for m, n, warps in ((64, 256, 8), (128, 64, 8), (128, 128, 8), (64, 128, 4), (64, 64, 4))
]


def _guard(spec: W4a16Spec) -> Objection:
    return spec.unsupported or not_half(spec.dtype)


def _candidates(spec: W4a16Spec) -> list[Values]:
    return [
        {**tile, "block_k": max(16, math.gcd(int(tile["block_k"]), spec.group_size))}
        for tile in TILES
    ]


def _fits(spec: W4a16Spec, values: Values) -> Objection:
    if values == spec.tile:
        return HOSTS_OWN_TILE
    rows, columns, depth = (int(values[f"block_{side}"]) for side in "mnk")
    if spec.group_size % depth:  # The kernel loads one scale for each step along K.
        return f"block_k={depth} does not divide the group size, {spec.group_size}"
    # An upper bound: for a few tiles the compiler keeps the weights in registers.
    prefetched = rows * (int(values["stages"]) - 1)
    return too_large(spec.device, max(rows, prefetched + columns) * depth)


def _prepare(spec: W4a16Spec, values: Values) -> Runner:
    grid = (-(-spec.m // int(values["block_m"])), -(-spec.n // int(values["block_n"])))
    changes = {f"BLOCK_{side.upper()}": values[f"block_{side}"] for side in "mnk"}
    changes |= options(values["warps"], values["stages"], values["waves_per_eu"])

    def run(launch: Launch) -> Any:
        return launch.changed(changes, grid)

    return run


PATCH = Patch(
    "w4a16-tile",
    "Retiles the 4-bit GEMM for prefill",
    (
        Implementation(
            W4a16Spec,
            _guard,
            _candidates,
            _prepare,
            gate=frozenset({"gfx1150"}),
            upstream=lambda spec: spec.upstream,
            fits=_fits,
        ),
    ),
    parameters=(
        block("block_m", "rows in a tile"),
        block("block_n", "columns in a tile", 512),
        block("block_k", "depth of a step; it must divide the group size"),
        WARPS,
        STAGES,
        WAVES_PER_EU,
        at_least("min_m", "fewest rows", 513, lambda spec: spec.m),
        at_most("max_m", "most rows", 1024, lambda spec: spec.m),
        Limit(
            "timed_layers",
            "only the (N, K) of Qwen3-VL-4B",
            high=1,
            default=1,
            holds=lambda spec, _: (spec.n, spec.k) in _TIMED_LAYERS,
        ),
    ),
    examples=tuple(
        Example(
            f"Qwen3-VL-4B, 660 x {n} x {k}",
            "vllm:w4a16",
            {"m": 660, "n": n, "k": k, "group_size": 128},
            small={"m": 70, "n": 264, "k": 256},
        )
        for n, k in _TIMED_LAYERS
    ),
)
