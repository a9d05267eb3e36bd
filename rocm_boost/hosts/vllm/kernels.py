"""vLLM's Triton kernels: where each is, and how to read its launches."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection
from types import ModuleType

from rocm_boost.calls.launch import packed_prefill, specs
from rocm_boost.calls.launch.call import KernelArguments, Launch
from rocm_boost.calls.launch.intercept import intercept
from rocm_boost.calls.launch.specs import (
    PackedPrefillSpec,
    PagedPrefillSpec,
    UnifiedAttentionSpec,
    W4a16Spec,
)
from rocm_boost.calls.reasons import BATCH_INVARIANT, first_of
from rocm_boost.calls.words import dtype_name
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.dispatch.site import Site
from rocm_boost.hardware import devices
from rocm_boost.hardware.architectures import RDNA3_PLUS
from rocm_boost.hosts.vllm import defaults, launchers, seeded
from rocm_boost.hosts.vllm.awq_limits import KERNEL_MODULE
from rocm_boost.patching.swaps import Swaps, find

_PAST_THE_WINDOW = ("USE_PER_SEQ_CAUSAL", "USE_MM_PREFIX", "USE_R_SWA")
_QUANTISED = "a quantised cache or output"
_NARROW, _TUNED = "the host already launches a narrow tile", "vLLM already tunes this launch"

_DEFAULT_OPTIONS = {"warps": 4, "stages": 2, "waves_per_eu": 0}
"""Triton's, on AMD cards."""


def _intercept_text_prefill(module: ModuleType, swaps: Swaps, dispatcher: Dispatcher) -> None:
    launcher = find(module, "context_attention_fwd")
    noting = launchers.noting_outline(launcher, dispatcher, "max_input_len", "q", "k_cache")
    arguments = KernelArguments(
        inputs=("Q",),
        output="Out",
        shaped=("Q", "B_Seqlen", "K_cache"),
        constants=("BLOCK_M", "BLOCK_N", "BLOCK_SIZE", "SLIDING_WINDOW", "num_queries_per_kv"),
        optional=("USE_FP8", "CAUSAL"),
        describe=functools.partial(_describe_text_prefill, dispatcher),
        seeded=seeded.text_prefill,
        strides=seeded.TEXT_PREFILL_STRIDES,
        needs=("B_Start_Loc", "sm_scale"),
        outline=launchers.noted_outline,
    )
    intercept(module, "_fwd_kernel", arguments, swaps, dispatcher)
    swaps.attribute(module, "context_attention_fwd", noting, by_name=True)


def _describe_text_prefill(dispatcher: Dispatcher, launch: Launch) -> PagedPrefillSpec:
    query = launch["Q"]
    return PagedPrefillSpec(
        **specs.query_fields(query, query.size(1) // launch["num_queries_per_kv"]),
        sequences=launch["B_Seqlen"].size(0),
        longest=launchers.noted_longest(),
        causal=bool(launch.get("CAUSAL", True)),
        windowed=launch["SLIDING_WINDOW"] > 0,
        tile={
            "block_m": launch["BLOCK_M"],
            "block_n": launch["BLOCK_N"],
            "cache_block": launch["BLOCK_SIZE"],
        },
        unsupported=first_of(
            (launch["K_cache"].dtype != query.dtype or launch.get("USE_FP8")) and _QUANTISED,
            not callable(launch.grid) and "a grid that does not follow the tile",
            dispatcher.is_batch_invariant() and BATCH_INVARIANT,
        ),
    )


def _intercept_unified(module: ModuleType, swaps: Swaps, dispatcher: Dispatcher) -> None:
    launcher = find(module, "unified_attention")
    noting = launchers.noting_outline(launcher, dispatcher, "max_seqlen_q", "q", "k")
    arguments = KernelArguments(
        inputs=("query_ptr",),
        output="output_ptr",
        shaped=("query_ptr", "seq_lens_ptr", "key_cache_ptr"),
        constants=("BLOCK_M", "BLOCK_Q", "TILE_SIZE", "SLIDING_WINDOW", "num_seqs"),
        optional=("USE_FP8", "USE_TD", "USE_QQ_BIAS", "USE_CAUSAL", *_PAST_THE_WINDOW),
        describe=functools.partial(_describe_unified, module, dispatcher),
        seeded=seeded.unified,
        strides=seeded.UNIFIED_STRIDES,
        needs=("query_start_len_ptr", "scale"),
        outline=launchers.noted_outline,
    )
    split = hasattr(module, "kernel_unified_attention_2d")
    intercept(module, "kernel_unified_attention" + "_2d" * split, arguments, swaps, dispatcher)
    swaps.attribute(module, "unified_attention", noting, by_name=True)


def _describe_unified(
    module: ModuleType, dispatcher: Dispatcher, launch: Launch
) -> UnifiedAttentionSpec:
    query, cache = launch["query_ptr"], launch["key_cache_ptr"]
    sequences, kv_heads = launch["num_seqs"], cache.size(2)
    causal, windowed = bool(launch.get("USE_CAUSAL", True)), launch["SLIDING_WINDOW"] > 0
    grid = (query.size(0) // launch["BLOCK_Q"] + sequences, kv_heads)
    # The kernel zeroes the values outside the window of a tile's first query. Where another of
    # its queries may see those, the result changes with the tile's height.
    sees_past_window = windowed and (not causal or any(map(launch.get, _PAST_THE_WINDOW)))
    is_invariant = getattr(module, "is_batch_invariant", False) or dispatcher.is_batch_invariant()
    return UnifiedAttentionSpec(
        **specs.query_fields(query, kv_heads),
        sequences=sequences,
        longest=launchers.noted_longest(),
        causal=causal,
        windowed=windowed,
        tile={"block_m": launch["BLOCK_M"], "tile": launch["TILE_SIZE"], **_options(launch)},
        upstream=_TUNED if launch.get("num_warps") else None,  # Only its tables set the warps.
        unsupported=first_of(
            launch.grid != grid and f"a split-KV launch, or {specs.UNKNOWN_GRID}",
            (cache.dtype != query.dtype or launch.get("USE_FP8")) and _QUANTISED,
            launch.get("USE_TD") and "tensor descriptors",
            # The kernel reads a row of that bias for each row of the tile, with no bound.
            launch.get("USE_QQ_BIAS") and "a tree of speculative tokens",
            sees_past_window and "a sliding window that is not plainly causal",
            is_invariant and BATCH_INVARIANT,
        ),
    )


def _intercept_w4a16(module: ModuleType, swaps: Swaps, dispatcher: Dispatcher) -> None:
    arguments = KernelArguments(
        inputs=("a_ptr",),
        output="c_ptr",
        shaped=("a_ptr", "c_ptr", "b_ptr"),
        constants=("BLOCK_M", "BLOCK_N", "BLOCK_K", "group_size", "HAS_ZP"),
        optional=("PACKED_DEQUANT",),
        needs=("M", "N", "K", "scales_ptr", "zp_ptr"),
        describe=functools.partial(_describe_w4a16, dispatcher),
        seeded=seeded.w4a16,
        strides=seeded.W4A16_STRIDES,
    )
    intercept(module, "_triton_w4a16_skinny_fmt_kernel", arguments, swaps, dispatcher)


def _describe_w4a16(dispatcher: Dispatcher, launch: Launch) -> W4a16Spec:
    activations, m, n = launch["a_ptr"], launch["M"], launch["N"]
    tile = {f"block_{side}": launch[f"BLOCK_{side.upper()}"] for side in "mnk"} | _options(launch)
    grid = (-(-m // tile["block_m"]), -(-n // tile["block_n"]))
    return W4a16Spec(
        devices.get(activations.get_device()),
        dtype_name(activations.dtype),
        m,
        n,
        launch["K"],
        group_size=launch["group_size"],
        zero_points=bool(launch["HAS_ZP"]),
        tile=tile,
        upstream=None if tile == _untuned_w4a16_tile(m) else _TUNED,
        unsupported=first_of(
            launch.grid != grid and specs.UNKNOWN_GRID,
            dispatcher.is_batch_invariant() and BATCH_INVARIANT,
        ),
    )


def _untuned_w4a16_tile(m: int) -> dict[str, int]:
    """That of a card that vLLM has no table for."""
    rows, columns = (32, 64) if m <= 32 else (64, 64) if m <= 64 else (128, 128)
    return {"block_m": rows, "block_n": columns, "block_k": 32, **_DEFAULT_OPTIONS}


def _options(launch: Launch) -> dict[str, int]:
    """Only the warps are in the signature, but vLLM derives the others from values that are."""
    given = {
        "warps": launch.get("num_warps"),
        "stages": launch.get("num_stages"),
        "waves_per_eu": launch.get("waves_per_eu"),
    }
    return {name: given[name] or default for name, default in _DEFAULT_OPTIONS.items()}


def _if_source_has(
    pattern: str, archs: Collection[str], reason: str
) -> Callable[[str, str], str | None]:
    return lambda source, arch: reason if arch in archs and re.search(pattern, source) else None


ENCODER_PREFILL = Site(
    "vllm.encoder-prefill",
    PackedPrefillSpec,
    ("vllm.v1.attention.ops.triton_prefill_attention",),
    packed_prefill.MARKER,
    packed_prefill.install,
    upstream=_if_source_has(r"_prefer_narrow_kv_tile\(\)", RDNA3_PLUS, _NARROW),
)
TEXT_PREFILL = Site(
    "vllm.text-prefill",
    PagedPrefillSpec,
    ("vllm.v1.attention.ops.prefix_prefill",),
    r"\b_fwd_kernel\[",
    _intercept_text_prefill,
    bypassed=defaults.text_prefill,
    upstream=_if_source_has(r"\bon_rdna\(\)", RDNA3_PLUS, _NARROW),
)
UNIFIED = Site(
    "vllm.unified",
    UnifiedAttentionSpec,
    ("vllm.v1.attention.ops.triton_unified_attention",),
    r"\bkernel_unified_attention(_2d)?\[",
    _intercept_unified,
    bypassed=defaults.unified,
    upstream=_if_source_has("_GFX1100_2D_CONFIGS", ("gfx1100", "gfx1201"), _TUNED),
)
W4A16 = Site(
    "vllm.w4a16",
    W4a16Spec,
    (KERNEL_MODULE,),
    r"\b_triton_w4a16_skinny_fmt_kernel\[",
    _intercept_w4a16,
    bypassed=defaults.w4a16,
    upstream=_if_source_has(r"\b_on_gfx1151\(\)", ("gfx1151", "gfx1200", "gfx1201"), _TUNED),
)
SITES = (ENCODER_PREFILL, TEXT_PREFILL, UNIFIED, W4A16)
