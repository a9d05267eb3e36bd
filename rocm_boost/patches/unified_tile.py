"""A prefill-sized tile for vLLM's unified attention, whose default is shaped for decode."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rocm_boost.patches._common import (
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
    upstream_if,
)
from rocm_boost.patching.records import Example, Patch, Site, Upstream, Values
from rocm_boost.routes import seams
from rocm_boost.routes.facts import Prefill
from rocm_boost.tuning.trial import Runner

if TYPE_CHECKING:
    from rocm_boost.routes.launch import Launch

_TUNED = Upstream("vLLM already tunes this launch")


def _tiles(*rows: tuple[int, ...]) -> list[Values]:
    names = ("block_m", "tile", "warps", "stages", "waves_per_eu")
    return [dict(zip(names, row, strict=True)) for row in rows]


# The first was timed on gfx1150. The others are untimed here, and follow what vLLM chose for
# gfx1100 and gfx1201: taller tiles for long prompts, and more warps for a wide head's registers.
UP_TO_128 = _tiles(
    (64, 32, 4, 1, 4), (128, 32, 8, 2, 0), (128, 64, 8, 1, 0), (64, 64, 4, 1, 0), (64, 64, 4, 2, 0)
)
WIDER = _tiles((64, 32, 8, 1, 0), (128, 32, 8, 1, 0), (64, 16, 8, 1, 0), (32, 32, 4, 1, 0))


def _guard(call: Prefill) -> str | None:
    cause = call.unusual or not_half(call.dtype)
    return cause or (_TUNED if call.tile["warps"] else None)


def _candidates(call: Prefill) -> list[Values]:
    tiles = UP_TO_128 if call.head_dim <= 128 else WIDER
    return sorted(tiles, key=lambda tile: _fits(call, tile) is not None)


def _fits(call: Prefill, values: Values) -> str | None:
    rows, keys = int(values["block_m"]), int(values["tile"])
    if rows < call.heads // call.kv_heads:
        return "block_m is less than the query heads of one KV head"
    # The queries pass through before the loop. Only a pipelined loop holds keys and values at once.
    in_loop = keys * min(2, int(values["stages"]))
    return too_large(call.device, max(rows, in_loop) * padded(call.head_dim))


def _prepare(facts: Prefill, values: Values) -> Runner:
    from rocm_boost.routes.launch import options

    # A tile's rows are tokens times the query heads of one KV head, and the grid counts tiles.
    tokens = int(values["block_m"]) // (facts.heads // facts.kv_heads)
    grid = (facts.tokens // tokens + facts.sequences, facts.kv_heads)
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
        Site(
            seams.VLLM_UNIFIED,
            _guard,
            _candidates,
            _prepare,
            frozenset({"gfx1150"}),
            fits=_fits,
            predict=upstream_if("_GFX1100_2D_CONFIGS", frozenset({"gfx1100", "gfx1201"}), _TUNED),
        ),
    ),
    parameters=(
        block("block_m", "query rows in a tile"),
        block("tile", "keys in a tile"),
        WARPS,
        STAGES,
        WAVES_PER_EU,
        at_least("min_query", "the batch's longest query, at least", 65, lambda c: c.longest),
        at_most("max_query", "the batch's longest query, at most", 4095, lambda c: c.longest),
        exactly("heads", "number of query heads", 32),
        exactly("kv_heads", "number of KV heads", 8),
        exactly("head_dim", "size of a head", 128),
    ),
    examples=(
        _example("Qwen3-VL-4B prefill, 660 tokens", 660),
        _example("Qwen3-VL-4B prefill, 4,000 tokens", 4000),
    ),
)
