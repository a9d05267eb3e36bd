"""A `PagedProblem` as a call of vLLM's function for its layout."""

import importlib
import inspect

import torch

ROCM, TRITON = "vllm.rocm-attn", "vllm.triton-attn"
FUNCTIONS = {
    ROCM: ("vllm.v1.attention.ops.chunked_prefill_paged_decode", "chunked_prefill_paged_decode"),
    TRITON: ("vllm.v1.attention.ops.triton_unified_attention", "unified_attention"),
}
LAYOUTS = {ROCM: {"layout": "packed", "new_tokens": True}, TRITON: {"layout": "token-major"}}


def function(site):
    """Look it up before `boosted` once: on a torch without ROCm, the hook lets later imports be."""
    module, name = FUNCTIONS[site]
    return getattr(importlib.import_module(module), name)


def takes(site, parameter):
    return parameter in inspect.signature(function(site)).parameters


def arguments(site, problem):
    ours = problem.arguments()
    query, values = ours["query"], ours["value_cache"]
    out, scale = torch.zeros_like(query), query.size(2) ** -0.5
    longest = max(length for _, length in problem.sequences)
    one = torch.ones((), device=query.device)
    if site == TRITON:
        return {
            "q": query,
            "k": ours["key_cache"],
            "v": values,
            "out": out,
            "cu_seqlens_q": ours["starts"],
            "max_seqlen_q": ours["max_queries"],
            "seqused_k": ours["lengths"],
            "max_seqlen_k": longest,
            "softmax_scale": scale,
            "causal": True,
            "block_table": ours["page_table"],
            "window_size": (problem.window - 1, 0) if problem.window else (-1, -1),
            "softcap": problem.softcap or 0,
            "sinks": problem.sinks,
            "q_descale": None,
            "k_descale": one,
            "v_descale": one,
        }
    interleaved = {"use_interleaved_v_cache": True} if values.ndim == 5 else {}
    return {
        "query": query,
        "key": ours["new_keys"],
        "value": ours["new_values"],
        "output": out,
        "kv_cache_dtype": "auto",
        "key_cache": ours["key_cache"],
        "value_cache": values.view(*values.shape[:2], query.size(2), -1),
        "block_table": ours["page_table"],
        "query_start_loc": ours["starts"],
        "seq_lens": ours["lengths"],
        "max_seq_len": longest,
        "max_query_len": ours["max_queries"],
        "k_scale": one,
        "v_scale": one,
        "sliding_window": problem.window or 0,
        "sm_scale": scale,
        "sinks": problem.sinks,
        **interleaved,
    }


def call(site, given):
    function(site)(**given)
    return given["out" if site == TRITON else "output"]
