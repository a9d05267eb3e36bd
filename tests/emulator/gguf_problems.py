"""The GGUF kernel's problems. Their answers are Diffusers' own, to the bit."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from rocm_boost.ops.gguf import dequantize
from rocm_boost.ops.gguf_formats import FORMATS


class SameBits(NamedTuple):
    call: Callable[[], torch.Tensor]
    answer: torch.Tensor

    def check(self, card):
        from tests.rig.gguf_weights import assert_same_bits

        assert_same_bits(card.call(self.call), self.answer)


def settings(family):
    """It has no tiles. Each type is another variant, and so is each dtype."""
    types = dict.fromkeys(("Q4_K", *FORMATS))
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    return [{"quant_type": name, "dtype": dtype} for dtype in dtypes for name in types]


def weight(quant_type, dtype):
    """It ends inside a program."""
    from tests.rig import gguf_weights  # Diffusers takes seconds to import.

    data = gguf_weights.random_bytes(quant_type, 37, 512)
    answer = gguf_weights.stock(data, quant_type, dtype)
    yield SameBits(lambda: dequantize(data, quant_type, dtype), answer)
