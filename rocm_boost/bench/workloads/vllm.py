"""Workloads for vLLM. A `window` counts the query's own token, as in a model's configuration."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rocm_boost.bench.workloads import Job, reference, require
from rocm_boost.bench.workloads.inputs import Inputs

__all__ = ["encoder_prefill", "text_prefill", "unified", "vision_sdpa", "w4a16"]

PAGE = 16
"""Tokens in one block of the KV cache: vLLM's default."""


def encoder_prefill(
    inputs: Inputs,
    *,
    lengths: Sequence[int],
    heads: int,
    kv_heads: int | None = None,
    head_dim: int,
    causal: bool = False,
    window: int | None = None,
) -> Job:
    """The Triton attention of embedding, rerank and encoder models. It has no cache."""
    host = require("vllm.v1.attention.ops.triton_prefill_attention", "context_attention_fwd")
    query = inputs.normal(sum(lengths), heads, head_dim)
    key, value = (inputs.normal(sum(lengths), kv_heads or heads, head_dim) for _ in range(2))
    out = inputs.output(*query.shape)
    starts, counts, longest = inputs.offsets(lengths)[:-1], inputs.integers(lengths), max(lengths)
    reach = None if window is None else window - 1
    options = {"is_causal": causal, "sliding_window_q": reach, "sliding_window_k": reach}

    def run() -> Tensor:
        host.context_attention_fwd(query, key, value, out, starts, counts, longest, **options)
        return out

    return Job(
        run,
        lambda: reference.packed_attention(
            query, key, value, lengths, lengths, causal=causal, window=window
        ),
    )


class PagedBatch:
    """Sequences of `contexts` cached and `lengths` new tokens, in cache blocks out of order."""

    def __init__(
        self,
        inputs: Inputs,
        lengths: Sequence[int],
        contexts: Sequence[int],
        heads: int,
        kv_heads: int,
        head_dim: int,
    ) -> None:
        self.lengths = lengths
        self.totals = [new + cached for new, cached in zip(lengths, contexts, strict=True)]
        self.query = inputs.normal(sum(lengths), heads, head_dim)
        self.out = inputs.output(*self.query.shape)

        # Kernels read the table a whole tile at a time, so it is wider than any sequence needs.
        blocks = [-(-total // PAGE) for total in self.totals]
        table = torch.zeros(len(blocks), max(blocks) + 16, dtype=torch.int64, device=inputs.device)
        for row, owned in zip(
            table, torch.split(inputs.shuffled(sum(blocks)), blocks), strict=True
        ):
            row[: len(owned)] = owned
        self.table = table.int()
        self.key_cache = inputs.normal(sum(blocks), PAGE, kv_heads, head_dim)
        self.value_cache = inputs.normal(sum(blocks), PAGE, kv_heads, head_dim)

    def gather(self, cache: Tensor, counts: Sequence[int]) -> Tensor:
        """The last `counts` tokens of each sequence, end to end."""
        sequences = zip(self.table, self.totals, counts, strict=True)
        return torch.cat(
            [cache[row].flatten(0, 1)[total - count : total] for row, total, count in sequences]
        )

    def packed_caches(self) -> tuple[Tensor, Tensor]:
        """In ROCM_ATTN's layout, whose keys keep 16 bytes of each head together."""
        keys = self.key_cache.unflatten(3, (-1, 16 // self.key_cache.itemsize))  # type: ignore[no-untyped-call]
        values = self.value_cache.permute(0, 2, 3, 1)
        return keys.permute(0, 2, 3, 1, 4).contiguous(), values.contiguous()

    def unified_arguments(self, inputs: Inputs, window: int | None) -> dict[str, Any]:
        return {
            "q": self.query,
            "k": self.key_cache,
            "v": self.value_cache,
            "out": self.out,
            "cu_seqlens_q": inputs.offsets(self.lengths),
            "max_seqlen_q": max(self.lengths),
            "seqused_k": inputs.integers(self.totals),
            "max_seqlen_k": max(self.totals),
            "softmax_scale": self.query.size(2) ** -0.5,
            "causal": True,
            "window_size": (-1, -1) if window is None else (window - 1, 0),
            "block_table": self.table,
            "softcap": 0,
            "q_descale": None,
            "k_descale": None,
            "v_descale": None,
        }

    def expected(self, window: int | None) -> Tensor:
        key = self.gather(self.key_cache, self.totals)
        value = self.gather(self.value_cache, self.totals)
        return reference.packed_attention(
            self.query, key, value, self.lengths, self.totals, causal=True, window=window
        )


def text_prefill(
    inputs: Inputs,
    *,
    lengths: Sequence[int],
    contexts: Sequence[int],
    heads: int,
    kv_heads: int,
    head_dim: int,
    window: int | None = None,
) -> Job:
    """The default prefill of text models on ROCm."""
    host = require("vllm.v1.attention.ops.prefix_prefill", "context_attention_fwd")
    batch = PagedBatch(inputs, lengths, contexts, heads, kv_heads, head_dim)
    key_cache, value_cache = batch.packed_caches()
    one = torch.ones((), dtype=torch.float32, device=inputs.device)
    arguments = {
        "q": batch.query,
        "k": batch.gather(batch.key_cache, lengths),
        "v": batch.gather(batch.value_cache, lengths),
        "o": batch.out,
        "kv_cache_dtype": "auto",
        "k_cache": key_cache,
        "v_cache": value_cache,
        "b_loc": batch.table,
        "b_start_loc": inputs.offsets(lengths),
        "b_seq_len": inputs.integers(batch.totals),
        "max_seq_len": max(batch.totals),
        "max_input_len": max(lengths),
        "k_scale": one,
        "v_scale": one,
        "sliding_window": window,
    }

    def run() -> Tensor:
        host.context_attention_fwd(**arguments)
        return batch.out

    return Job(run, lambda: batch.expected(window))


def unified(
    inputs: Inputs,
    *,
    lengths: Sequence[int],
    contexts: Sequence[int],
    heads: int,
    kv_heads: int,
    head_dim: int,
    window: int | None = None,
) -> Job:
    """Unified attention, which serves prefill and decode (a length of 1) in one launch."""
    host = require("vllm.v1.attention.ops.triton_unified_attention", "unified_attention")
    batch = PagedBatch(inputs, lengths, contexts, heads, kv_heads, head_dim)
    arguments = batch.unified_arguments(inputs, window)

    def run() -> Tensor:
        host.unified_attention(**arguments)
        return batch.out

    return Job(run, lambda: batch.expected(window))


def w4a16(
    inputs: Inputs, *, m: int, n: int, k: int, group_size: int, zero_points: bool = False
) -> Job:
    """The Triton GEMM of 4-bit weights on RDNA: [m, k] by the transpose of [n, k]."""
    host = require(
        "vllm.model_executor.kernels.linear.mixed_precision.rdna_hybrid_w4a16",
        "triton_w4a16_skinny_fmt_gemm",
    )
    x = inputs.normal(m, k)
    weights = inputs.below(16, n, k)
    scales = inputs.normal(n, k // group_size, std=0.2 * k**-0.5)
    zeros = inputs.below(16, *scales.shape) if zero_points else torch.full_like(scales, 8)
    packed = _pack_nibbles(weights, order=(0, 2, 4, 6, 1, 3, 5, 7))
    if not zero_points:
        host_zeros = None
    elif "N // 8" in inspect.getsource(host.triton_w4a16_skinny_fmt_gemm):
        # Newer releases pack eight rows to a word. The signature stayed, so only the source tells.
        host_zeros = _pack_nibbles(zeros.T, order=range(8)).T.contiguous()
    else:
        host_zeros = zeros.to(inputs.dtype)

    def expected() -> Tensor:
        groups = weights.view(n, -1, group_size).double()
        groups -= zeros[..., None]
        groups *= scales[..., None]
        return reference.linear(x, groups.view(n, k))

    return Job(
        lambda: host.triton_w4a16_skinny_fmt_gemm(x, packed, scales, group_size, zp=host_zeros),
        expected,
    )


def _pack_nibbles(values: Tensor, order: Sequence[int]) -> Tensor:
    """Pack each eight values of a row into an int32, taking them in `order` from the low bits."""
    words = torch.zeros_like(values[:, ::8], memory_format=torch.contiguous_format)
    for place, index in enumerate(order):
        words |= values[:, index::8] << 4 * place
    return words


def vision_sdpa(inputs: Inputs, *, tokens: int, heads: int, head_dim: int) -> Job:
    """The default attention of vision towers."""
    host = require("vllm.v1.attention.ops.vit_attn_wrappers", "apply_sdpa")
    query, key, value = (inputs.normal(1, tokens, heads, head_dim) for _ in range(3))
    return Job(
        lambda: host.apply_sdpa(query, key, value),
        lambda: reference.batch_attention(query, key, value),
    )
