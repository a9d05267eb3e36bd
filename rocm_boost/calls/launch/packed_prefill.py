"""Reads the launches of a packed prefill kernel. Several hosts have one, from a common ancestor."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rocm_boost.calls.launch import batches, specs
from rocm_boost.calls.launch.call import KernelArguments, Launch
from rocm_boost.calls.launch.intercept import argument_names, intercept
from rocm_boost.calls.launch.specs import PackedPrefillSpec
from rocm_boost.calls.reasons import BATCH_INVARIANT, first_of
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.patching.swaps import Swaps, find

if TYPE_CHECKING:
    from rocm_boost.calls.seeds import Seeds

MARKER = r"\b_fwd_kernel\["
_TENSORS = ("Q", "K", "V", "Out")
# Every argument that we understand. Any other may change the result.
_PLAIN_ATTENTION = re.compile(
    r"[QKV]|Out|Sinks|sm_scale|B_Start_Loc|B_Seqlen|kv_group_num|Lk|stride_[qkvo](bs|h)"
    r"|BLOCK_(M|N|DMODEL|DMODEL_TAIL)|HEAD_STRIDE_ALIGNED_8"
    r"|IS_CAUSAL|SLIDING_WINDOW_[QK]|USE_SINKS|SINKS_BIAS_KEY0"
)


def install(
    module: ModuleType, swaps: Swaps, dispatcher: Dispatcher, causal_fault: str | None = None
) -> None:
    """`causal_fault` is what a narrower tile does to this kernel's causal path, if anything."""
    names = argument_names(module, "_fwd_kernel")
    unknown = [name for name in names if not _PLAIN_ATTENTION.fullmatch(name)]
    # Later releases multiply the scale by log2(e) in the launcher, and use exp2 in the kernel.
    in_kernel = _names_used(find(module, "_fwd_kernel.fn"))
    rescaled = "RCP_LN2" in _names_used(find(module, "context_attention_fwd"))
    if in_kernel & {"exp", "exp2"} != {"exp2" if rescaled else "exp"}:
        unknown.append("a scale that we cannot read")

    def describe(launch: Launch) -> PackedPrefillSpec:
        query, value, out = launch["Q"], launch["V"], launch["Out"]
        # The grid is (sequences, heads, blocks of queries).
        known_grid = not callable(launch.grid) and len(launch.grid) == 3
        sequences, _, blocks = launch.grid if known_grid else (1, 1, 0)
        is_like_query = (out.shape, out.dtype) == (query.shape, query.dtype)
        return PackedPrefillSpec(
            **specs.query_fields(query, value.size(1)),
            sequences=sequences,
            longest=min(blocks * launch["BLOCK_M"], query.size(0)),
            causal=bool(launch["IS_CAUSAL"]),
            windowed=any(launch.get(f"SLIDING_WINDOW_{side}", 0) > 0 for side in "QK"),
            tile={"block_m": launch["BLOCK_M"], "block_n": launch["BLOCK_N"]},
            unsupported=None if known_grid else specs.UNKNOWN_GRID,
            needs_hosts_kernel=first_of(
                ", ".join(unknown),
                launch.get("USE_SINKS") and "sinks",
                value.size(2) != query.size(2) and "unequal head dims",
                not is_like_query and "an output unlike the query",
                dispatcher.is_batch_invariant() and BATCH_INVARIANT,
            ),
            needs_hosts_tile=causal_fault if launch["IS_CAUSAL"] else None,
            scale_factor=math.log(2) if rescaled else 1.0,
        )

    arguments = KernelArguments(
        inputs=("Q", "K", "V"),
        output="Out",
        shaped=("Q", "Out", "V"),
        constants=("BLOCK_M", "BLOCK_N", "IS_CAUSAL"),
        optional=("SLIDING_WINDOW_Q", "SLIDING_WINDOW_K", "USE_SINKS"),
        needs=("sm_scale", "B_Start_Loc", "B_Seqlen"),
        describe=describe,
        seeded=_seeded,
        strides={n: (f"stride_{n[0].lower()}bs", f"stride_{n[0].lower()}h") for n in _TENSORS},
    )
    intercept(module, "_fwd_kernel", arguments, swaps, dispatcher)


def _seeded(launch: Launch, sizes: Mapping[str, int], seeds: Seeds) -> Launch:
    counts = batches.lengths(sizes)
    values = {
        **{name: seeds.with_rows(launch[name], sizes["tokens"]) for name in ("K", "V", "Out")},
        "Q": seeds.queries(launch["Q"], sizes["tokens"], launch["sm_scale"]),
        "B_Start_Loc": seeds.integers(batches.starts(counts)[:-1], launch["B_Start_Loc"]),
        "B_Seqlen": seeds.integers(counts, launch["B_Seqlen"]),
    }
    blocks = -(-sizes["longest"] // launch["BLOCK_M"])
    return launch.replacing(values, (len(counts), launch.grid[1], blocks))


def _names_used(function: Any) -> set[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return set(code.co_names if code else ())
