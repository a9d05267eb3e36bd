"""The functions behind vLLM's two attention backends."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rocm_boost.calls.paged.arguments import Arguments, Names, Options
from rocm_boost.calls.paged.spec import PagedAttentionSpec
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.dispatch.site import Site
from rocm_boost.hosts.vllm import defaults
from rocm_boost.patches import paged_attention, prefill_tile, unified_tile
from rocm_boost.patching.swaps import Swaps
from rocm_boost.state import process
from rocm_boost.tuning.conditions import is_replayed

_TRITON_BACKEND = "vllm.v1.attention.backends.triton_attn"
_HIP_KERNEL_KEYS = 128 * 1024


def _rocm_options(given: Arguments) -> Options:
    return Options(
        given.get("sm_scale"),
        max(given.get("sliding_window") or 0, 0) or None,
        None,
        given.get("sinks"),
        bool(given.get("use_interleaved_v_cache")),
    )


def _intercept_rocm(module: ModuleType, swaps: Swaps, dispatcher: Dispatcher) -> None:
    from rocm_boost.calls.paged.intercept import intercept

    intercept(
        *(module, "chunked_prefill_paged_decode", swaps, dispatcher),
        names=Names(
            query="query",
            key_cache="key_cache",
            value_cache="value_cache",
            out="output",
            page_table="block_table",
            starts="query_start_loc",
            lengths="seq_lens",
            max_queries="max_query_len",
            max_keys="max_seq_len",
            new_keys="key",
            new_values="value",
        ),
        read_options=_rocm_options,
        understood=(
            *("sm_scale", "sliding_window", "sinks", "use_interleaved_v_cache"),
            *("kv_cache_dtype", "k_scale", "v_scale"),  # They matter only to an 8-bit cache.
        ),
        expected={},
        fast_kernel_keys=_HIP_KERNEL_KEYS,
    )


def _triton_options(given: Arguments) -> Options:
    before = given["window_size"][0]
    return Options(
        given["softmax_scale"],
        before + 1 if before >= 0 else None,
        max(given["softcap"], 0) or None,
        given.get("sinks"),
    )


def _noting_graph_mode(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def init(builder: Any, *args: Any, **kwargs: Any) -> None:
        stock(builder, *args, **kwargs)
        compilation = getattr(getattr(builder, "vllm_config", None), "compilation_config", None)
        mode = getattr(compilation, "cudagraph_mode", None)
        process.replays_prompts |= getattr(mode, "name", None) == "FULL"

    return init


def _understated_queries(given: Arguments) -> str | None:
    """vLLM's kernel takes that argument as a hint, and some releases capture with a wrong one."""
    if process.replays_prompts and is_replayed() and given["max_seqlen_q"] < given["q"].size(0):
        return "a graph that may replay longer queries than it was captured with"
    return None


def _intercept_triton(module: ModuleType, swaps: Swaps, dispatcher: Dispatcher) -> None:
    from rocm_boost.calls.paged.intercept import intercept

    if module.__name__ == _TRITON_BACKEND:
        swaps.attribute(module, "TritonAttentionMetadataBuilder.__init__", _noting_graph_mode)
        return
    intercept(
        *(module, "unified_attention", swaps, dispatcher),
        names=Names(
            query="q",
            key_cache="k",
            value_cache="v",
            out="out",
            page_table="block_table",
            starts="cu_seqlens_q",
            lengths="seqused_k",
            max_queries="max_seqlen_q",
            max_keys="max_seqlen_k",
        ),
        read_options=_triton_options,
        understood=(
            *("softmax_scale", "window_size", "softcap", "sinks"),
            *("k_descale", "v_descale"),  # They matter only to an 8-bit cache.
            # These qualify arguments that keep a call stock.
            *("use_alibi_sqrt", "mm_prefix_clamp_sliding_window"),
            # These say how vLLM splits the keys.
            *("seq_threshold_3D", "num_par_softmax_segments", "window_aware_segments"),
            *("softmax_segm_output", "softmax_segm_max", "softmax_segm_expsum"),
        ),
        expected={"causal": True, "q_descale": None},
        guard=_understated_queries,
    )


def _if_enabled(tile_patch: str) -> Callable[[], str | None]:
    """A tile patch acts inside the stock function, so a call that we took would never reach it."""

    def choice() -> str | None:
        enabled = process.settings.enabled - process.settings.disabled
        is_chosen = tile_patch in enabled and paged_attention.PATCH.name not in enabled
        return f"ROCM_BOOST_ENABLE names {tile_patch}" if is_chosen else None

    return choice


ROCM_ATTN = Site(
    "vllm.rocm-attn",
    PagedAttentionSpec,
    ("vllm.v1.attention.ops.chunked_prefill_paged_decode",),
    r"def chunked_prefill_paged_decode\(",
    _intercept_rocm,
    bypassed=defaults.text_prefill,
    users_choice=_if_enabled(prefill_tile.PATCH.name),
)
TRITON_ATTN = Site(
    "vllm.triton-attn",
    PagedAttentionSpec,
    ("vllm.v1.attention.ops.triton_unified_attention",),
    r"\bunified_attention\(",
    _intercept_triton,
    further_modules=re.escape(_TRITON_BACKEND),
    bypassed=defaults.unified,
    users_choice=_if_enabled(unified_tile.PATCH.name),
)
SITES = (ROCM_ATTN, TRITON_ATTN)
