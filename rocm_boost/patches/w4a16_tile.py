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
_UNTUNED_TILES = ((32, 64, 32), (64, 64, 32), (128, 128, 32))
"""What vLLM launches, with 4 warps, on a card that it has no table for."""

_TIMED_LAYERS = ((19456, 2560), (2560, 9728), (6144, 2560), (2560, 4096))
"""(N, K) of Qwen3-VL-4B's layers."""
_TILES = ((64, 256, 64, 8), (128, 64, 64, 8), (64, 128, 64, 4), (128, 128, 64, 8), (64, 64, 64, 4))
_DEFAULT_STAGES = 2  # Triton's own on AMD, which the timed tile kept.


def _guard(call: Matmul) -> str | None:
    tile = (call.tile["block_m"], call.tile["block_n"], call.tile["block_k"])
    untuned = tile in _UNTUNED_TILES and call.tile["warps"] == 4
    return call.unusual or not_half(call.dtype) or (None if untuned else _TUNED)


def _candidates(call: Matmul) -> list[Values]:
    return [
        {
            "block_m": rows,
            "block_n": columns,
            "block_k": max(16, math.gcd(depth, call.group_size)),
            "warps": warps,
            "stages": _DEFAULT_STAGES,
            "waves_per_eu": 0,
        }
        for rows, columns, depth, warps in _TILES
    ]


def _fits(call: Matmul, values: Values) -> str | None:
    rows, columns, depth = (int(values[f"block_{side}"]) for side in "mnk")
    if call.group_size % depth:  # The kernel loads one scale for each step along K.
        return f"block_k={depth} does not divide the group size, {call.group_size}"
    return too_large(call.device, rows * depth * max(1, int(values["stages"]) - 1), columns * depth)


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
