"""The hosts' Triton kernels: where each is, and how to read its launches."""

from __future__ import annotations

import functools
import inspect
import math
import re
from types import ModuleType
from typing import Any

from rocm_boost.hardware import devices
from rocm_boost.patching.router import Router
from rocm_boost.patching.swaps import Swaps, find
from rocm_boost.routes import paged
from rocm_boost.routes.facts import Matmul, Prefill, dtype_name
from rocm_boost.routes.launch import Kernel, Launch, argument_names, intercept
from rocm_boost.tuning.conditions import is_batch_invariant

# Every argument of the packed kernels that we understand. Any other may change the result.
_PLAIN_ATTENTION = re.compile(
    r"[QKV]|Out|Sinks|sm_scale|B_Start_Loc|B_Seqlen|kv_group_num|Lk|stride_[qkvo](bs|h)"
    r"|BLOCK_(M|N|DMODEL|DMODEL_TAIL)|HEAD_STRIDE_ALIGNED_8"
    r"|IS_CAUSAL|SLIDING_WINDOW_[QK]|USE_SINKS|SINKS_BIAS_KEY0"
)
_PAST_THE_WINDOW = ("USE_PER_SEQ_CAUSAL", "USE_MM_PREFIX", "USE_R_SWA")
_QUANTISED = "a quantised cache or output"
_BATCH_INVARIANT = "batch-invariant mode"
_UNKNOWN_GRID = "a grid that we do not know"


def at_packed_prefill(module: ModuleType, swaps: Swaps, router: Router) -> None:
    """vLLM's encoder prefill and SGLang's vision prefill, which share an ancestor."""
    names = argument_names(module, "_fwd_kernel")
    unknown = [name for name in names if not _PLAIN_ATTENTION.fullmatch(name)]
    # Later releases multiply the scale by log2(e) in the launcher, and use exp2 in the kernel.
    in_kernel = _names_used(find(module, "_fwd_kernel.fn"))
    rescaled = "RCP_LN2" in _names_used(find(module, "context_attention_fwd"))
    if in_kernel & {"exp", "exp2"} != {"exp2" if rescaled else "exp"}:
        unknown.append("a scale that we cannot read")
    spec = Kernel(
        inputs=("Q", "K", "V"),
        output="Out",
        shaped=("Q", "Out", "V"),
        constants=("BLOCK_M", "BLOCK_N", "IS_CAUSAL"),
        optional=("SLIDING_WINDOW_Q", "SLIDING_WINDOW_K", "USE_SINKS"),
        needs=("sm_scale", "B_Start_Loc", "B_Seqlen"),
        describe=functools.partial(
            _packed_prefill, ", ".join(unknown), math.log(2) if rescaled else 1.0
        ),
    )
    intercept(module, "_fwd_kernel", spec, swaps, router)


def _names_used(function: Any) -> set[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return set(code.co_names if code else ())


def _packed_prefill(unknown: str, scale_factor: float, launch: Launch) -> Prefill:
    query, value, out = launch["Q"], launch["V"], launch["Out"]
    # The grid is (sequences, heads, blocks of queries).
    known_grid = not callable(launch.grid) and len(launch.grid) == 3
    sequences, _, blocks = launch.grid if known_grid else (1, 1, 0)
    extras = (
        unknown,
        launch.get("USE_SINKS") and "sinks",
        value.size(2) != query.size(2) and "unequal head dims",
        (out.shape, out.dtype) != (query.shape, query.dtype) and "an output unlike the query",
        is_batch_invariant() and _BATCH_INVARIANT,
    )
    return Prefill(
        **_queries(query, value.size(1)),
        sequences=sequences,
        longest=min(blocks * launch["BLOCK_M"], query.size(0)),
        causal=bool(launch["IS_CAUSAL"]),
        windowed=any(launch.get(f"SLIDING_WINDOW_{side}", 0) > 0 for side in "QK"),
        tile={"block_m": launch["BLOCK_M"], "block_n": launch["BLOCK_N"]},
        unusual=None if known_grid else _UNKNOWN_GRID,
        extra=_first(extras),
        scale_factor=scale_factor,
    )


def _first(causes: tuple[object, ...]) -> str | None:
    return next((str(cause) for cause in causes if cause), None)


def _queries(query: Any, kv_heads: int) -> dict[str, Any]:
    tokens, heads, head_dim = query.shape
    return {
        "device": devices.get(query.get_device()),
        "dtype": dtype_name(query.dtype),
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "tokens": tokens,
    }


def at_text_prefill(module: ModuleType, swaps: Swaps, router: Router) -> None:
    telling = paged.telling(
        find(module, "context_attention_fwd"), router, "max_input_len", "q", "k_cache"
    )
    spec = Kernel(
        inputs=("Q",),
        output="Out",
        shaped=("Q", "B_Seqlen", "K_cache"),
        constants=("BLOCK_M", "BLOCK_N", "BLOCK_SIZE", "SLIDING_WINDOW", "num_queries_per_kv"),
        optional=("USE_FP8", "CAUSAL"),
        describe=_text_prefill,
        outline=paged.outline_at_hand,
    )
    intercept(module, "_fwd_kernel", spec, swaps, router)
    swaps.attribute(module, "context_attention_fwd", telling, by_name=True)


def _text_prefill(launch: Launch) -> Prefill:
    query = launch["Q"]
    causes = (
        (launch["K_cache"].dtype != query.dtype or launch.get("USE_FP8")) and _QUANTISED,
        not callable(launch.grid) and "a grid that does not follow the tile",
        is_batch_invariant() and _BATCH_INVARIANT,
    )
    return Prefill(
        **_queries(query, query.size(1) // launch["num_queries_per_kv"]),
        sequences=launch["B_Seqlen"].size(0),
        longest=paged.longest_at_hand(),
        causal=bool(launch.get("CAUSAL", True)),
        windowed=launch["SLIDING_WINDOW"] > 0,
        tile={
            "block_m": launch["BLOCK_M"],
            "block_n": launch["BLOCK_N"],
            "cache_block": launch["BLOCK_SIZE"],
        },
        unusual=_first(causes),
    )


def at_unified_attention(module: ModuleType, swaps: Swaps, router: Router) -> None:
    telling = paged.telling(find(module, "unified_attention"), router, "max_seqlen_q", "q", "k")
    spec = Kernel(
        inputs=("query_ptr",),
        output="output_ptr",
        shaped=("query_ptr", "seq_lens_ptr", "key_cache_ptr"),
        constants=("BLOCK_M", "BLOCK_Q", "TILE_SIZE", "SLIDING_WINDOW", "num_seqs"),
        optional=("USE_FP8", "USE_TD", "USE_QQ_BIAS", "USE_CAUSAL", *_PAST_THE_WINDOW),
        describe=functools.partial(_unified_attention, module),
        outline=paged.outline_at_hand,
    )
    split = hasattr(module, "kernel_unified_attention_2d")
    intercept(module, "kernel_unified_attention" + "_2d" * split, spec, swaps, router)
    swaps.attribute(module, "unified_attention", telling, by_name=True)


def _unified_attention(module: ModuleType, launch: Launch) -> Prefill:
    query, cache = launch["query_ptr"], launch["key_cache_ptr"]
    sequences, kv_heads = launch["num_seqs"], cache.size(2)
    causal, windowed = bool(launch.get("USE_CAUSAL", True)), launch["SLIDING_WINDOW"] > 0
    grid = (query.size(0) // launch["BLOCK_Q"] + sequences, kv_heads)
    # The kernel zeroes the values outside the window of a tile's first query. Where another of
    # its queries may see those, the result changes with the tile's height.
    sees_past_window = windowed and (not causal or any(map(launch.get, _PAST_THE_WINDOW)))
    causes = (
        launch.grid != grid and f"a split-KV launch, or {_UNKNOWN_GRID}",
        (cache.dtype != query.dtype or launch.get("USE_FP8")) and _QUANTISED,
        launch.get("USE_TD") and "tensor descriptors",
        # The kernel reads a row of that bias for each row of the tile, with no bound.
        launch.get("USE_QQ_BIAS") and "a tree of speculative tokens",
        sees_past_window and "a sliding window that is not plainly causal",
        (getattr(module, "is_batch_invariant", False) or is_batch_invariant()) and _BATCH_INVARIANT,
    )
    return Prefill(
        **_queries(query, kv_heads),
        sequences=sequences,
        longest=paged.longest_at_hand(),
        causal=causal,
        windowed=windowed,
        tile={"block_m": launch["BLOCK_M"], "warps": launch.get("num_warps", 0)},
        unusual=_first(causes),
    )


def at_w4a16(module: ModuleType, swaps: Swaps, router: Router) -> None:
    spec = Kernel(
        inputs=("a_ptr",),
        output="c_ptr",
        shaped=("a_ptr", "c_ptr", "b_ptr"),
        constants=("BLOCK_M", "BLOCK_N", "BLOCK_K", "group_size", "HAS_ZP"),
        needs=("M", "N", "K"),
        describe=_w4a16,
    )
    intercept(module, "_triton_w4a16_skinny_fmt_kernel", spec, swaps, router)


def _w4a16(launch: Launch) -> Matmul:
    activations = launch["a_ptr"]
    m, n = launch["M"], launch["N"]
    blocks = (-(-m // launch["BLOCK_M"]), -(-n // launch["BLOCK_N"]))
    causes = (
        launch.grid != blocks and _UNKNOWN_GRID,
        is_batch_invariant() and _BATCH_INVARIANT,
    )
    return Matmul(
        devices.get(activations.get_device()),
        dtype_name(activations.dtype),
        m,
        n,
        launch["K"],
        group_size=launch["group_size"],
        zero_points=bool(launch["HAS_ZP"]),
        tile={
            **{name.lower(): launch[name] for name in ("BLOCK_M", "BLOCK_N", "BLOCK_K")},
            "warps": launch.get("num_warps", 4),
        },
        unusual=_first(causes),
    )
