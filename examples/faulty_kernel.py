"""Runs a script with a simulated fault in the CPU's fused attention kernel.

    python examples/faulty_kernel.py script.py [arguments]

Fused attention on RDNA 3 and 3.5 ends at head dim 256, and some builds silently return garbage
above it (pytorch/pytorch#189849). The noise here is our imitation, and not a card's real output.
"""

from __future__ import annotations

import runpy
import sys
import warnings

import torch
from torch import Tensor

WIDEST_HEAD = 256


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    output, _ = torch.ops.aten._scaled_dot_product_attention_math(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale
    )
    # As if these columns had never been written. A seed keeps the demo repeatable.
    output[..., WIDEST_HEAD:].normal_(0, 4, generator=torch.Generator().manual_seed(0))
    return output, query.new_empty(query.shape[:-1])  # Only a backward pass reads the second.


if __name__ == "__main__":
    # It lies below SDPA, where a card's kernel does, and knows nothing of who calls it.
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that its own kernel is being replaced.
        library.impl("_scaled_dot_product_flash_attention_for_cpu", fused_attention, "CPU")
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
