"""A tile for vLLM's 4-bit GEMM on the cards that vLLM has no table for."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from rocm_boost.patches._common import (
    STAGES,
    WARPS,
    WAVES_PER_EU,
    at_least,
    at_most,
    block,
    not_half,
    too_large,
    upstream_if,
)
from rocm_boost.patching.records import Example, Limit, Patch, Site, Upstream, Values
from rocm_boost.routes import seams
from rocm_boost.routes.facts import Matmul
from rocm_boost.tuning.trial import Runner

if TYPE_CHECKING:
    from rocm_boost.routes.launch import Launch

_TUNED = Upstream("vLLM already tunes this launch")
_TUNED_ARCHS = frozenset({"gfx1151", "gfx1200", "gfx1201"})

_TIMED_LAYERS = ((19456, 2560), (2560, 9728), (6144, 2560), (2560, 4096))
"""(N, K) of Qwen3-VL-4B's layers."""
# The first was timed on gfx1150, with Triton's own two stages. The others are untimed here, and
# follow what vLLM chose for prefill on gfx1151 and gfx1201.
TILES: list[Values] = [
    {"block_m": m, "block_n": n, "block_k": 64, "warps": warps, "stages": 2, "waves_per_eu": 0}
    for m, n, warps in ((64, 256, 8), (128, 64, 8), (128, 128, 8), (64, 128, 4), (64, 64, 4))
]


def _untuned_tile(m: int) -> Values:
    """What vLLM launches on a card that it has no table for. A table may use these at other M."""
    rows, columns = (32, 64) if m <= 32 else (64, 64) if m <= 64 else (128, 128)
    return {"block_m": rows, "block_n": columns, "block_k": 32, "warps": 4}


def _guard(call: Matmul) -> str | None:
    untuned = call.tile == _untuned_tile(call.m)
    return call.unusual or not_half(call.dtype) or (None if untuned else _TUNED)


def _candidates(call: Matmul) -> list[Values]:
    return [
        {**tile, "block_k": max(16, math.gcd(int(tile["block_k"]), call.group_size))}
        for tile in TILES
    ]


def _fits(call: Matmul, values: Values) -> str | None:
    rows, columns, depth = (int(values[f"block_{side}"]) for side in "mnk")
    if call.group_size % depth:  # The kernel loads one scale for each step along K.
        return f"block_k={depth} does not divide the group size, {call.group_size}"
    # An upper bound: for a few tiles the compiler keeps the weights in registers.
    prefetched = rows * (int(values["stages"]) - 1)
    return too_large(call.device, max(rows, prefetched + columns) * depth)


def _prepare(facts: Matmul, values: Values) -> Runner:
    from rocm_boost.routes.launch import options

    grid = (-(-facts.m // int(values["block_m"])), -(-facts.n // int(values["block_n"])))
    changes = {f"BLOCK_{side.upper()}": values[f"block_{side}"] for side in "mnk"}
    changes |= options(values["warps"], values["stages"], values["waves_per_eu"])

    def run(launch: Launch) -> Any:
        return launch.changed(changes, grid)

    return run


PATCH = Patch(
    "w4a16-tile",
    "Retiles the 4-bit GEMM for prefill",
    (
        Site(
            seams.VLLM_W4A16,
            _guard,
            _candidates,
            _prepare,
            frozenset({"gfx1150"}),
            fits=_fits,
            predict=upstream_if(r"\b_on_gfx1151\(\)", _TUNED_ARCHS, _TUNED),
        ),
    ),
    parameters=(
        block("block_m", "rows in a tile"),
        block("block_n", "columns in a tile", 512),
        block("block_k", "depth of a step; it must divide the group size"),
        WARPS,
        STAGES,
        WAVES_PER_EU,
        at_least("min_m", "fewest rows", 513, lambda call: call.m),
        at_most("max_m", "most rows", 1024, lambda call: call.m),
        Limit(
            "timed_layers",
            "only the (N, K) of Qwen3-VL-4B",
            high=1,
            default=1,
            holds=lambda call, _: (call.n, call.k) in _TIMED_LAYERS,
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
