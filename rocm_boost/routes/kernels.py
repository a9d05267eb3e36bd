"""The hosts' Triton kernels: where each is, and how to read its launches."""

from __future__ import annotations

import functools
import inspect
import math
import re
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rocm_boost.hardware import devices
from rocm_boost.patching.records import Moved
from rocm_boost.patching.router import Router
from rocm_boost.patching.swaps import Swaps, find
from rocm_boost.routes.facts import Matmul, Prefill, dtype_name
from rocm_boost.routes.launch import Kernel, Launch, argument_names, intercept
from rocm_boost.tuning.conditions import is_batch_invariant

# Every argument of the packed kernels that we understand. Any other may change the result.
_PLAIN_ATTENTION = re.compile(
    r"[QKV]|Out|Sinks|sm_scale|B_Start_Loc|B_Seqlen|kv_group_num|Lk|stride_[qkvo](bs|h)"
    r"|BLOCK_(M|N|DMODEL|DMODEL_TAIL)|HEAD_STRIDE_ALIGNED_8"
    r"|IS_CAUSAL|SLIDING_WINDOW_[QK]|USE_SINKS|SINKS_BIAS_KEY0"
)
_BATCH_INVARIANT = "batch-invariant mode"
_LONGEST_DECODE = 16
"""Speculative decoding verifies several tokens of a sequence in one step."""


def at_packed_prefill(module: ModuleType, swaps: Swaps, router: Router) -> None:
    """vLLM's encoder prefill and SGLang's vision prefill, which share an ancestor."""
    names = argument_names(module, "_fwd_kernel")
    unknown = [name for name in names if not _PLAIN_ATTENTION.fullmatch(name)]
    # Later releases multiply the scale by log2(e) in the launcher, and use exp2 in the kernel.
    in_base_two = "exp2" in _names_used(find(module, "_fwd_kernel.fn"))
    rescaled = "RCP_LN2" in _names_used(find(module, "context_attention_fwd"))
    unknown += ["a scale that we cannot read"] * (in_base_two != rescaled)
    spec = Kernel(
        inputs=("Q", "K", "V"),
        output="Out",
        shaped=("Q", "B_Seqlen", "V"),
        constants=("BLOCK_M", "BLOCK_N", "IS_CAUSAL"),
        optional=("SLIDING_WINDOW_Q", "SLIDING_WINDOW_K", "USE_SINKS"),
        needs=("sm_scale", "B_Start_Loc", "B_Seqlen"),
        describe=functools.partial(
            _packed_prefill, ", ".join(unknown), math.log(2) if in_base_two else 1.0
        ),
    )
    intercept(module, "_fwd_kernel", spec, swaps, router)


def _names_used(function: Any) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code.co_names if code else ()


def _packed_prefill(unknown: str, scale_factor: float, launch: Launch) -> Prefill:
    query, key, value = launch.inputs()
    unequal = key.shape != value.shape or query.size(2) != key.size(2)
    extras = (
        unknown,
        launch.get("USE_SINKS") and "sinks",
        unequal and "unequal head dims",
        callable(launch.grid) and "a grid that hides the longest sequence",
        is_batch_invariant() and _BATCH_INVARIANT,
    )
    return Prefill(
        **_batch(launch, query, key.size(1)),
        causal=bool(launch["IS_CAUSAL"]),
        windowed=any(launch.get(f"SLIDING_WINDOW_{side}", 0) > 0 for side in "QK"),
        tile={"block_m": launch["BLOCK_M"], "block_n": launch["BLOCK_N"]},
        extra=next(filter(None, extras), None),
        scale_factor=scale_factor,
    )


def _batch(launch: Launch, query: Any, kv_heads: int) -> dict[str, Any]:
    """The facts of a kernel whose grid is (sequences, heads, blocks of queries)."""
    grid = launch.grid(launch.by_keyword()) if callable(launch.grid) else launch.grid
    return {
        **_queries(query, kv_heads),
        "sequences": grid[0],
        "longest": min(grid[2] * launch["BLOCK_M"], query.size(0)),
    }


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
    spec = Kernel(
        inputs=("Q",),
        output="Out",
        shaped=("Q", "B_Seqlen", "K_cache"),
        constants=("BLOCK_M", "BLOCK_N", "BLOCK_SIZE", "SLIDING_WINDOW", "num_queries_per_kv"),
        optional=("USE_FP8", "CAUSAL"),
        describe=_text_prefill,
    )
    intercept(module, "_fwd_kernel", spec, swaps, router)


def _text_prefill(launch: Launch) -> Prefill:
    query = launch["Q"]
    quantised = launch["K_cache"].dtype != query.dtype or launch.get("USE_FP8")
    causes = (
        quantised and "fp8",
        not callable(launch.grid) and "a grid that does not follow the tile",
    )
    return Prefill(
        **_batch(launch, query, query.size(1) // launch["num_queries_per_kv"]),
        causal=bool(launch.get("CAUSAL", True)),
        windowed=launch["SLIDING_WINDOW"] > 0,
        tile={
            "block_m": launch["BLOCK_M"],
            "block_n": launch["BLOCK_N"],
            "cache_block": launch["BLOCK_SIZE"],
        },
        unusual=next(filter(None, causes), None),
    )


class _Batch(threading.local):
    longest: int | None = None
    """The longest query of the prefill that this thread is about to launch."""


_batch_at_hand = _Batch()


def at_unified_attention(module: ModuleType, swaps: Swaps, router: Router) -> None:
    """The kernel is never told its longest query, so the launcher is wrapped to tell us."""
    parameters = list(inspect.signature(find(module, "unified_attention")).parameters)
    if "max_seqlen_q" not in parameters:
        raise Moved("unified_attention no longer takes max_seqlen_q")
    spec = Kernel(
        inputs=("query_ptr",),
        output="output_ptr",
        shaped=("query_ptr", "seq_lens_ptr", "key_cache_ptr"),
        constants=("BLOCK_M", "BLOCK_Q", "TILE_SIZE", "SLIDING_WINDOW", "num_seqs"),
        optional=("IS_3D", "USE_FP8", "USE_TD", "USE_CAUSAL"),
        describe=functools.partial(_unified_attention, module),
        hint=functools.partial(getattr, _batch_at_hand, "longest"),
    )
    split = hasattr(module, "kernel_unified_attention_2d")
    intercept(module, "kernel_unified_attention" + "_2d" * split, spec, swaps, router)
    factory = functools.partial(_telling_longest, parameters.index("max_seqlen_q"))
    swaps.attribute(module, "unified_attention", factory, by_name=True)


def _telling_longest(position: int, stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def unified_attention(*args: Any, **kwargs: Any) -> Any:
        longest = args[position] if position < len(args) else kwargs.get("max_seqlen_q")
        if type(longest) is not int or longest <= _LONGEST_DECODE:
            return stock(*args, **kwargs)
        _batch_at_hand.longest = longest
        try:
            return stock(*args, **kwargs)
        finally:
            _batch_at_hand.longest = None

    return unified_attention


def _unified_attention(module: ModuleType, launch: Launch) -> Prefill:
    query, cache = launch["query_ptr"], launch["key_cache_ptr"]
    causes = (
        (launch.get("IS_3D") or len(launch.grid) != 2) and "a split-KV launch",
        (cache.dtype != query.dtype or launch.get("USE_FP8")) and "a quantised cache or output",
        launch.get("USE_TD") and "tensor descriptors",
        (getattr(module, "is_batch_invariant", False) or is_batch_invariant()) and _BATCH_INVARIANT,
    )
    return Prefill(
        **_queries(query, cache.size(2)),
        sequences=launch["num_seqs"],
        longest=_batch_at_hand.longest or 0,
        causal=bool(launch.get("USE_CAUSAL", True)),
        windowed=launch["SLIDING_WINDOW"] > 0,
        tile={"block_m": launch["BLOCK_M"], "warps": launch.get("num_warps", 0)},
        unusual=next(filter(None, causes), None),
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
        launch.grid != blocks and "a grid that we do not know",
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
        unusual=next(filter(None, causes), None),
    )
