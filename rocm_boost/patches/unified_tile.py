"""A prefill-sized tile for vLLM's unified attention, whose default is shaped for decode."""

from __future__ import annotations

from typing import Any

from rocm_boost.calls.launch.call import Launch, options
from rocm_boost.calls.launch.specs import UnifiedAttentionSpec
from rocm_boost.dispatch.patch import Example, Implementation, Objection, Patch, Values
from rocm_boost.patches._common import (
    HOSTS_OWN_TILE,
    STAGES,
    WARPS,
    WAVES_PER_EU,
    at_least,
    at_most,
    block,
    exactly,
    not_half,
    padded,
    too_large,
)
from rocm_boost.tuning.trial_call import Runner


def _tiles(*rows: tuple[int, ...]) -> list[Values]:
    names = ("block_m", "tile", "warps", "stages", "waves_per_eu")
    return [dict(zip(names, row, strict=True)) for row in rows]


# The first was timed on gfx1150. The others are untimed here, and follow what vLLM chose for
# gfx1100 and gfx1201: taller tiles for long prompts, and more warps for a wide head's registers.
UP_TO_128 = _tiles(
    (64, 32, 4, 1, 4), (128, 32, 8, 2, 0), (128, 64, 8, 1, 0), (64, 64, 4, 1, 0), (64, 64, 4, 2, 0)
)
WIDER = _tiles((64, 32, 8, 1, 0), (128, 32, 8, 1, 0), (64, 16, 8, 1, 0), (32, 32, 4, 1, 0))


def _guard(spec: UnifiedAttentionSpec) -> Objection:
    return spec.unsupported or not_half(spec.dtype)


def _candidates(spec: UnifiedAttentionSpec) -> list[Values]:
    tiles = UP_TO_128 if spec.head_dim <= 128 else WIDER
    return sorted(tiles, key=lambda tile: _fits(spec, tile) not in (None, HOSTS_OWN_TILE))


def _fits(spec: UnifiedAttentionSpec, values: Values) -> Objection:
    if values == spec.tile:
        return HOSTS_OWN_TILE
    rows, keys = int(values["block_m"]), int(values["tile"])
    if rows < spec.heads // spec.kv_heads:
        return "block_m is less than the query heads of one KV head"
    # The queries pass through before the loop. Only a pipelined loop holds keys and values at once.
    in_loop = keys * min(2, int(values["stages"]))
    return too_large(spec.device, max(rows, in_loop) * padded(spec.head_dim))


def _prepare(spec: UnifiedAttentionSpec, values: Values) -> Runner:
    # A tile's rows are tokens times the query heads of one KV head, and the grid counts tiles.
    tokens = int(values["block_m"]) // (spec.heads // spec.kv_heads)
    grid = (spec.tokens // tokens + spec.sequences, spec.kv_heads)
    changes = {
        "BLOCK_M": values["block_m"],
        "BLOCK_Q": tokens,
        "TILE_SIZE": values["tile"],
        **options(values["warps"], values["stages"], values["waves_per_eu"]),
    }

    def run(launch: Launch) -> Any:
        return launch.changed(changes, grid)

    return run


def _example(title: str, tokens: int) -> Example:
    return Example(
        title,
        "vllm:unified",
        {"lengths": [tokens], "contexts": [0], "heads": 32, "kv_heads": 8, "head_dim": 128},
        small={"lengths": [70], "heads": 4, "kv_heads": 1},
    )


PATCH = Patch(
    "unified-tile",
    "Gives unified attention a prefill-sized tile",
    (
        Implementation(
            UnifiedAttentionSpec,
            _guard,
            _candidates,
            _prepare,
            gate=frozenset({"gfx1150"}),
            upstream=lambda spec: spec.upstream,
            fits=_fits,
        ),
    ),
    parameters=(
        block("block_m", "query rows in a tile"),
        block("tile", "keys in a tile"),
        WARPS,
        STAGES,
        WAVES_PER_EU,
        at_least("min_query", "the batch's longest query, at least", 65, lambda spec: spec.longest),
        at_most("max_query", "the batch's longest query, at most", 4095, lambda spec: spec.longest),
        exactly("heads", "number of query heads", 32),
        exactly("kv_heads", "number of KV heads", 8),
        exactly("head_dim", "size of a head", 128),
    ),
    examples=(
        _example("Qwen3-VL-4B prefill, 660 tokens", 660),
        _example("Qwen3-VL-4B prefill, 4,000 tokens", 4000),
    ),
)
