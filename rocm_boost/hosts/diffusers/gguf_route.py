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
"""The checksum of each type's `sample`, dequantised as our kernel does it. A release whose own
arithmetic gives another keeps that type stock."""

_as_subclass = Tensor._make_subclass


class Router:
    """Its methods take the dtype that the weight will be cast to, if any. Where they return None,
    the caller makes the stock call."""

    def __init__(
        self, module: ModuleType, stock: Callable[[Any], Tensor], dispatcher: Dispatcher
    ) -> None:
        find(module, "dequantize_functions")
        self._module, self._stock, self._dispatcher = module, stock, dispatcher
        self._parameter = find(module, "GGUFParameter")
        self._examined = functools.cache(self._examine)

    def of_parameter(self, weight: Any, dtype: torch.dtype | None) -> Tensor | None:
        if type(weight) is not self._parameter:
            return None
        # Reading even the parameter's shape would go through its `__torch_function__`.
        return self.of_bytes(_as_subclass(Tensor, weight), vars(weight).get("quant_type"), dtype)

    def of_bytes(self, data: Tensor, quant_type: Any, dtype: torch.dtype | None) -> Tensor | None:
        dispatcher = self._dispatcher
        try:
            decoder = context.restriction(data) or self.decoder(quant_type)
            if isinstance(decoder, str):
                dispatcher.decline_all(decoder)
                return None
            layout = (data.shape, data.is_contiguous(), data.storage_offset() % 4, data.dtype)
            signature = (decoder.quant_type, layout, data.device, dtype, is_replayed())
        except (AttributeError, RuntimeError, TypeError):
            return None  # Not a weight that we know. The stock call copes, or says why not.
        call = GgufCall(data, decoder, dtype)
        plan = dispatcher.plan_for(call, signature)
        return None if plan is None else plan(call)  # type: ignore[no-any-return,unused-ignore]

    def stock(self, data: Tensor, quant_type: Any) -> Tensor:
        return self._stock(self._parameter(data, quant_type=quant_type))

    def decoder(self, quant_type: Any) -> Decoder | str:
        """Or why that type stays stock."""
        return self._examined(quant_type, self._module.dequantize_functions.get(quant_type))

    def _examine(self, quant_type: Any, function: object) -> Decoder | str:
        # A plain number finds the same function, but has no name.
        known = (each for each in self._module.dequantize_functions if each == quant_type)
        quant_type = next(known, quant_type)
        name = getattr(quant_type, "name", str(quant_type))
        if name not in CHECKSUMS:
            return f"our kernel does not know {name}"
        if getattr(function, "__globals__", None) is not vars(self._module):
            return f"the function for {name} has been replaced"
        decoder = Decoder(name, functools.partial(self.stock, quant_type=quant_type))
        with contextlib.suppress(Exception):
            if checksum(decoder.stock(sample(name))) == CHECKSUMS[name]:
                return decoder
        return f"this release has other arithmetic for {name}"


def sample(quant_type: str) -> Tensor:
    """The same few blocks on every machine, on the CPU."""
    content = bytearray(hashlib.shake_128().digest(16 * FORMATS[quant_type].nbytes))
    return with_finite_scales(torch.frombuffer(content, dtype=torch.uint8), quant_type)


def checksum(values: Tensor) -> int:
    return zlib.crc32(bytes(values.view(torch.uint8).tolist()))
