"""Narrower tiles for the hosts' Triton prefill kernels, which spill registers on RDNA."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rocm_boost.hardware.architectures import RDNA3_PLUS
from rocm_boost.patches._common import block, not_half, padded, too_large, upstream_if
from rocm_boost.patching.records import Example, Moot, Patch, Site, Upstream, Values
from rocm_boost.routes import seams
from rocm_boost.routes.facts import Prefill
from rocm_boost.tuning.trial import Runner

if TYPE_CHECKING:
    from rocm_boost.routes.launch import Launch

_ARGUMENTS = {"block_m": "BLOCK_M", "block_n": "BLOCK_N", "cache_block": "BLOCK_SIZE"}
_NARROW = Upstream("the host already launches a narrow tile")

PACKED_TILES: list[Values] = [{"block_n": width} for width in (32, 16, 64)]
TEXT_TILES: list[Values] = [
    {"block_m": queries, "block_n": keys, "cache_block": cached}
    for queries, keys, cached in ((64, 32, 16), (64, 32, 32), (128, 32, 32), (32, 32, 16))
]


def _guard(call: Prefill) -> str | None:
    cause = call.unusual or not_half(call.dtype)
    return cause or (_NARROW if call.tile["block_n"] <= 32 else None)


def _guard_sglang(call: Prefill) -> str | None:
    return "SGLang's causal path gives NaN with a narrow tile" if call.causal else _guard(call)


def _narrowed(call: Prefill, values: Values) -> dict[str, int]:
    """The values are caps: a tile that the host chose is never widened."""
    return {**call.tile, **{name: min(int(cap), call.tile[name]) for name, cap in values.items()}}


def _fits(call: Prefill, values: Values) -> str | None:
    tile = _narrowed(call, values)
    if tile == call.tile:
        return Moot("the host's tile is no wider than that")
    # Queries, keys and values take turns in shared memory.
    return too_large(call.device, max(tile.values()) * padded(call.head_dim))


def _prepare(facts: Prefill, values: Values) -> Runner:
    changes = {_ARGUMENTS[name]: size for name, size in _narrowed(facts, values).items()}

    def run(launch: Launch) -> Any:
        return launch.changed(changes)

    return run


_ENCODER = {"lengths": [3520], "heads": 16}
_SMALL = {"lengths": [150, 70], "heads": 2}

PATCH = Patch(
    "prefill-tile",
    "Narrows the key tile of Triton prefill attention",
    (
        Site(
            seams.VLLM_ENCODER_PREFILL,
            _guard,
            lambda _: PACKED_TILES,
            _prepare,
            RDNA3_PLUS,
            fits=_fits,
            predict=upstream_if(r"_prefer_narrow_kv_tile\(\)", RDNA3_PLUS, _NARROW),
        ),
        Site(
            seams.VLLM_TEXT_PREFILL,
            _guard,
            lambda _: TEXT_TILES,
            _prepare,
            fits=_fits,
            predict=upstream_if(r"\bon_rdna\(\)", RDNA3_PLUS, _NARROW),
        ),
        Site(
            seams.SGLANG_VISION_PREFILL,
            _guard_sglang,
            lambda _: PACKED_TILES,
            _prepare,
            fits=_fits,
        ),
    ),
    parameters=(
        block("block_n", "most keys in a tile", 128),
        block("block_m", "most queries in a tile of text prefill", 128),
        block("cache_block", "most cached keys in a tile of text prefill", 128),
    ),
    examples=(
        *(
            Example(
                f"vLLM encoder, head dim {head_dim}",
                "vllm:encoder_prefill",
                {**_ENCODER, "head_dim": head_dim},
                _SMALL,
            )
            for head_dim in (64, 72, 128)
        ),
        Example(
            "vLLM text prefill",
            "vllm:text_prefill",
            {"lengths": [2048], "contexts": [1024], "heads": 32, "kv_heads": 8, "head_dim": 128},
            small={"lengths": [90], "contexts": [40], "heads": 2, "kv_heads": 1},
        ),
        Example(
            "SGLang vision, head dim 80",
            "sglang:vision_prefill",
            {**_ENCODER, "head_dim": 80},
            _SMALL,
        ),
    ),
)
