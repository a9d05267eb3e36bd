"""A model of Llama-3.2-1B's shape, and vLLM's options for it. Importing this needs no torch."""

from __future__ import annotations

import zlib
from typing import Any

CONFIG: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
FEW_SEQUENCES = 8
_GAINS = {"qkv_proj": 1.5, "o_proj": 0.3, "down_proj": 0.15}
"""Attention is sharp enough to matter after a long prompt, yet rounding errors do not grow."""


def engine_options(tokens: int, cache_bytes: int, sequences: int = FEW_SEQUENCES) -> dict[str, Any]:
    few_graphs = {"cudagraph_capture_sizes": [1, 2, 4, 8]}
    return {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "max_model_len": tokens,
        "max_num_seqs": sequences,
        # Engines share the card. Beside a fixed cache, the share is only checked to be free.
        "kv_cache_memory_bytes": cache_bytes,
        "gpu_memory_utilization": 0.01,
        "enable_prefix_caching": False,
        "compilation_config": few_graphs if sequences == FEW_SEQUENCES else {},
    }


def cache_bytes(layers: int, tokens: int) -> int:
    """For keys and values of two bytes each."""
    return 4 * int(CONFIG["num_key_value_heads"] * CONFIG["head_dim"]) * layers * tokens


def prompt(length: int) -> dict[str, list[int]]:
    import torch

    seeded = torch.Generator().manual_seed(length)
    return {"prompt_token_ids": torch.randint(5, 100_000, (length,), generator=seeded).tolist()}


def fill_weights(model: Any) -> None:
    """vLLM's dummy weights are so small that attention, right or wrong, would change no output.

    This writes in place, since the captured graphs read the same memory.
    """
    import torch

    for name, parameter in model.named_parameters():
        weight = parameter.data
        seeded = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
        layer = name.split(".")[-2]
        if weight.ndim < 2:
            weight.fill_(1)
        elif layer == "embed_tokens":
            weight.normal_(generator=seeded)
        else:
            weight.normal_(std=_GAINS.get(layer, 1) * weight.size(1) ** -0.5, generator=seeded)
