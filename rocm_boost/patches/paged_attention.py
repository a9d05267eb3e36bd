"""Our own Triton kernels for a server's decode and prefill over its paged cache."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rocm_boost.calls.paged.spec import PagedAttentionSpec
from rocm_boost.dispatch.patch import Example, Implementation, Objection, Patch, Values
from rocm_boost.hardware import devices
from rocm_boost.ops.tiles import AttentionTile, DecodeTile, decode_tiles, prefill_tiles
from rocm_boost.patches._common import (
    STAGES,
    WARPS,
    WAVES_PER_EU,
    block,
    no_triton,
    off_without_triton,
    padded,
    too_large,
)
from rocm_boost.settings import Parameter
from rocm_boost.tuning import toolchain
from rocm_boost.tuning.trial_call import Runner

if TYPE_CHECKING:
    from rocm_boost.calls.paged.call import PagedCall

_DECODE = "decode_"
"""The prefix of the decode tile's parameters."""


def _guard(spec: PagedAttentionSpec) -> str | None:
    return spec.unsupported or no_triton(spec.device)


def _candidates(spec: PagedAttentionSpec) -> list[Values]:
    target = devices.kernel_target(spec.device.index)
    decodes: list[Values] = [
        {_DECODE + name: value for name, value in tile._asdict().items()}
        for tile in decode_tiles(target, spec.head_dim)
    ]
    if spec.is_decode:
        return decodes
    # The other sequences of a prompt's batch decode.
    return [{**tile._asdict(), **decodes[0]} for tile in prefill_tiles(target, spec.head_dim)]


def _fits(spec: PagedAttentionSpec, values: Values) -> Objection:
    if values in _candidates(spec):  # The tests compile these for their cards.
        return None
    rows = max(int(value) for name, value in values.items() if "block" in name)
    return too_large(spec.device, rows * padded(spec.head_dim))


def _prepare(spec: PagedAttentionSpec, values: Values) -> Runner:
    toolchain.require()
    from rocm_boost.ops.paged_attention import paged_attention

    decode_tile = DecodeTile(*(int(values[_DECODE + name]) for name in DecodeTile._fields))
    prefill_tile = None
    if not spec.is_decode:
        prefill_tile = AttentionTile(*(int(values[name]) for name in AttentionTile._fields))

    def run(call: PagedCall) -> None:
        options = call.options
        paged_attention(
            **call.tensors(),
            max_queries=spec.longest,
            scale=options.scale,
            window=options.window,
            softcap=options.softcap,
            prefill_tile=prefill_tile,
            decode_tile=decode_tile,
        )

    return run


def _examples(backend: str) -> list[Example]:
    def example(title: str, shape: dict[str, Any], small: dict[str, Any]) -> Example:
        heads = {"backend": backend, "heads": 32, "kv_heads": 8, "head_dim": 64}
        small = {"heads": 4, "kv_heads": 2, **small}
        return Example(f"vLLM {backend}, {title}", "vllm_paged:attention", heads | shape, small)

    return [
        example(
            "decode after 32,000 tokens", {"lengths": [1], "contexts": [32000]}, {"contexts": [150]}
        ),
        example(
            "2,048 tokens after 8,192",
            {"lengths": [2048, 1], "contexts": [8192, 4000]},
            {"lengths": [40, 1], "contexts": [70, 30]},
        ),
    ]


PATCH = Patch(
    "paged-attention",
    "Runs a server's decode and prefill on our own Triton kernels",
    (
        Implementation(
            PagedAttentionSpec,
            _guard,
            _candidates,
            _prepare,
            fits=_fits,
            predict=off_without_triton,
        ),
    ),
    parameters=(
        block("block_m", "rows in a prefill tile: tokens times the query heads of a key head"),
        block("block_n", "keys in a prefill tile"),
        WARPS,
        STAGES,
        WAVES_PER_EU,
        block("decode_block_n", "keys in a decode tile"),
        Parameter("decode_warps", "`warps` for decode", 1, 16, power_of_two=True, tile=True),
        Parameter("decode_stages", "`stages` for decode", 1, 8, tile=True),
        Parameter("decode_programs", "decode programs for each compute unit", 1, 64, tile=True),
        Parameter("decode_waves_per_eu", "`waves_per_eu` for decode", 0, 16, tile=True),
    ),
    examples=(*_examples("ROCM_ATTN"), *_examples("TRITON_ATTN")),
    own_kernel=True,
)
