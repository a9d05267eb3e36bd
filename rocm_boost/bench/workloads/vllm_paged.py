"""A step of vLLM's attention backends, decode and prefill alike, called as they call it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rocm_boost.bench.workloads import Job, require
from rocm_boost.bench.workloads.inputs import Inputs
from rocm_boost.bench.workloads.vllm import PagedBatch

__all__ = ["attention"]

# vLLM's own choices for splitting the keys in TRITON_ATTN.
_SEGMENTS, _PROGRAMS_WITHOUT_SPLITS = 16, 128


def attention(
    inputs: Inputs,
    *,
    backend: str,
    lengths: Sequence[int],
    contexts: Sequence[int],
    heads: int,
    kv_heads: int,
    head_dim: int,
    window: int | None = None,
) -> Job:
    """`backend` is "ROCM_ATTN" or "TRITON_ATTN". A length of 1 is a sequence that decodes."""
    module, name, arguments_for = _BACKENDS[backend]
    host = require(f"vllm.v1.attention.ops.{module}", name)
    batch = PagedBatch(inputs, lengths, contexts, heads, kv_heads, head_dim)
    arguments = arguments_for(inputs, batch, window)

    def run() -> Tensor:
        getattr(host, name)(**arguments)
        return batch.out

    return Job(run, lambda: batch.expected(window))


def _rocm_arguments(inputs: Inputs, batch: PagedBatch, window: int | None) -> dict[str, Any]:
    key_cache, value_cache = batch.packed_caches()
    one = torch.ones((), dtype=torch.float32, device=inputs.device)
    return {
        "query": batch.query,
        "key": batch.gather(batch.key_cache, batch.lengths),
        "value": batch.gather(batch.value_cache, batch.lengths),
        "output": batch.out,
        "kv_cache_dtype": "auto",
        "key_cache": key_cache,
        "value_cache": value_cache,
        "block_table": batch.table,
        "query_start_loc": inputs.offsets(batch.lengths),
        "seq_lens": inputs.integers(batch.totals),
        "max_seq_len": max(batch.totals),
        "max_query_len": max(batch.lengths),
        "k_scale": one,
        "v_scale": one,
        "sliding_window": window,
    }


def _triton_arguments(inputs: Inputs, batch: PagedBatch, window: int | None) -> dict[str, Any]:
    _, heads, head_dim = batch.query.shape
    rows = _PROGRAMS_WITHOUT_SPLITS // batch.key_cache.size(2)

    def sums(*last: int) -> Tensor:
        return batch.query.new_empty((rows, heads, _SEGMENTS, *last), dtype=torch.float32)

    return batch.unified_arguments(inputs, window) | {
        "seq_threshold_3D": rows,
        "num_par_softmax_segments": _SEGMENTS,
        "softmax_segm_output": sums(1 << (head_dim - 1).bit_length()),
        "softmax_segm_max": sums(),
        "softmax_segm_expsum": sums(),
    }


_BACKENDS = {
    "ROCM_ATTN": ("chunked_prefill_paged_decode", "chunked_prefill_paged_decode", _rocm_arguments),
    "TRITON_ATTN": ("triton_unified_attention", "unified_attention", _triton_arguments),
}
