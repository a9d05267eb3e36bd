"""Narrower tiles for the hosts' Triton prefill kernels, which spill registers on RDNA."""

from __future__ import annotations

from typing import Any

from rocm_boost.calls.launch.call import Launch
from rocm_boost.calls.launch.specs import PackedPrefillSpec, PagedPrefillSpec, PrefillSpec
from rocm_boost.dispatch.patch import Example, Implementation, Objection, Patch, Values
from rocm_boost.hardware.architectures import RDNA3_PLUS
from rocm_boost.patches._common import block, not_half, padded, too_large
from rocm_boost.tuning.trial_call import Runner
from rocm_boost.verdicts import Decline, Why

_ARGUMENTS = {"block_m": "BLOCK_M", "block_n": "BLOCK_N", "cache_block": "BLOCK_SIZE"}

PACKED_TILES: list[Values] = [{"block_n": width} for width in (32, 16, 64)]
TEXT_TILES: list[Values] = [
    {"block_m": queries, "block_n": keys, "cache_block": cached}
    for queries, keys, cached in ((64, 32, 16), (64, 32, 32), (128, 32, 32), (32, 32, 16))
]


def _guard(spec: PrefillSpec) -> Objection:
    return spec.unsupported or not_half(spec.dtype)


def _guard_packed(spec: PackedPrefillSpec) -> Objection:
    return spec.needs_hosts_tile or _guard(spec)


def _upstream(spec: PrefillSpec) -> str | None:
    return "the host already launches a narrow tile" if spec.tile["block_n"] <= 32 else None


def _narrowed(spec: PrefillSpec, values: Values) -> dict[str, int]:
    """The values are caps: a tile that the host chose is never widened."""
    return {**spec.tile, **{name: min(int(cap), spec.tile[name]) for name, cap in values.items()}}


def _fits(spec: PrefillSpec, values: Values) -> Objection:
    tile = _narrowed(spec, values)
    if tile == spec.tile:
        return Decline(Why.NO_EFFECT, "the host's tile is no wider than that")
    # Queries, keys and values take turns in shared memory.
    return too_large(spec.device, max(tile.values()) * padded(spec.head_dim))


def _prepare(spec: PrefillSpec, values: Values) -> Runner:
    changes = {_ARGUMENTS[name]: size for name, size in _narrowed(spec, values).items()}

    def run(launch: Launch) -> Any:
        return launch.changed(changes)

    return run


_ENCODER = {"lengths": [3520], "heads": 16}
_SMALL = {"lengths": [150, 70], "heads": 2}

PATCH = Patch(
    "prefill-tile",
    "Narrows the key tile of Triton prefill attention",
    (
        Implementation(
            PackedPrefillSpec,
            _guard_packed,
            lambda _: PACKED_TILES,
            _prepare,
            gate=RDNA3_PLUS,
            timed_at=("vllm.encoder-prefill",),
            upstream=_upstream,
            fits=_fits,
        ),
        Implementation(
            PagedPrefillSpec,
            _guard,
            lambda _: TEXT_TILES,
            _prepare,
            upstream=_upstream,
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
