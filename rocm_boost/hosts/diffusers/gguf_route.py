"""From one of Diffusers' GGUF parameters to the dispatcher, if we know how its type is decoded."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rocm_boost.calls import context
from rocm_boost.calls.gguf.call import Decoder, GgufCall
from rocm_boost.calls.gguf.seeded import with_finite_scales
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.ops.gguf_formats import FORMATS
from rocm_boost.patching.swaps import find
from rocm_boost.tuning.conditions import is_replayed

Route = Callable[[Any, torch.dtype | None], Tensor | None]
"""Takes a weight, and the dtype that it will be cast to. None leaves it to the stock call."""

CHECKSUMS = {
    "Q4_0": 0x06E4D1E0,
    "Q4_1": 0xB95A1227,
    "Q5_0": 0x8D4BCE10,
    "Q5_1": 0x3E2F800B,
    "Q8_0": 0xCA481F14,
    "Q2_K": 0xEAFECF06,
    "Q3_K": 0x8D3CAB56,
    "Q4_K": 0x9CC782C5,
    "Q5_K": 0xD76A9603,
    "Q6_K": 0xB1181095,
    "IQ4_NL": 0x12D8DEBF,
    "IQ4_XS": 0x93280A90,
    "BF16": 0x5C2679D9,
}
"""Of what each type's `sample` gives in our kernel's arithmetic. A release may change its own."""


def eager_route(
    module: ModuleType, stock: Callable[[Any], Tensor], dispatcher: Dispatcher
) -> Route:
    parameter = find(module, "GGUFParameter")
    find(module, "dequantize_functions")
    declined, plan_for = dispatcher.declined, dispatcher.plan_for
    as_subclass, restriction_of = Tensor._make_subclass, context.restriction

    @functools.cache
    def decoder_for(quant_type: Any, function: Any) -> Decoder | str:
        """Or why that type stays stock."""
        name = getattr(quant_type, "name", str(quant_type))
        if name not in CHECKSUMS:
            return f"our kernel does not know {name}"
        if getattr(function, "__globals__", None) is not vars(module):
            return f"the function for {name} has been replaced"
        decoder = Decoder(name, lambda data: stock(parameter(data, quant_type=quant_type)))
        with contextlib.suppress(Exception):
            if checksum(decoder.stock(sample(name))) == CHECKSUMS[name]:
                return decoder
        return f"this release has other arithmetic for {name}"

    def route(weight: Any, dtype: torch.dtype | None) -> Tensor | None:
        if type(weight) is not parameter:
            return None
        try:
            # Reading even the parameter's shape would go through its `__torch_function__`.
            data, quant_type = as_subclass(Tensor, weight), weight.quant_type
            function = module.dequantize_functions[quant_type]
            decoder = restriction_of(data) or decoder_for(quant_type, function)
            if isinstance(decoder, str):
                if decoder not in declined:
                    dispatcher.decline_all(decoder)
                return None
            layout = (data.shape, data.is_contiguous(), data.storage_offset() % 4, data.dtype)
            signature = (quant_type, layout, data.device, dtype, is_replayed())
        except (AttributeError, KeyError, RuntimeError, TypeError):
            return None  # Not a weight that we know. The stock call copes, or says why not.
        call = GgufCall(data, decoder, dtype)
        plan = plan_for(call, signature)
        return None if plan is None else plan(call)  # type: ignore[no-any-return,unused-ignore]

    return route


def sample(quant_type: str) -> Tensor:
    """The same few blocks on every machine, on the CPU."""
    content = bytearray(hashlib.shake_128().digest(16 * FORMATS[quant_type].nbytes))
    return with_finite_scales(torch.frombuffer(content, dtype=torch.uint8), quant_type)


def checksum(values: Tensor) -> int:
    return zlib.crc32(bytes(values.view(torch.uint8).tolist()))
