"""One intercepted dequantisation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from rocm_boost.calls.gguf.seeded import with_finite_scales
from rocm_boost.calls.gguf.spec import GgufSpec
from rocm_boost.calls.seeds import Seeds
from rocm_boost.calls.words import dtype_name
from rocm_boost.dispatch.call import Call
from rocm_boost.hardware import devices
from rocm_boost.ops.gguf_formats import FORMATS, GROUP

_SEEDED_ROW = 256
"""Values: whole blocks of every type."""


class Decoder(NamedTuple):
    """How a host dequantises one of the types in `FORMATS`."""

    quant_type: str
    stock: Callable[[Tensor], Tensor]
    """Takes the bytes as a plain tensor."""


@dataclass(slots=True)
class GgufCall(Call):
    data: Tensor
    decoder: Decoder
    dtype: torch.dtype | None
    """What the caller casts the result to, if anything."""

    def describe(self) -> GgufSpec:
        data, quant_type = self.data, self.decoder.quant_type
        block = FORMATS[quant_type]
        dtype = dtype_name(self.dtype or block.dtype)
        values = data.numel() // block.nbytes * block.values
        reason = self._why_unsupported(values)
        return GgufSpec(
            devices.get(data.get_device()), dtype, values, quant_type, unsupported=reason
        )

    def _why_unsupported(self, values: int) -> str | None:
        data, block = self.data, FORMATS[self.decoder.quant_type]
        if data.is_meta or values == 0:
            return "no data"
        if data.dtype != torch.uint8 or data.size(-1) % block.nbytes or values % GROUP:
            return "the weight is not whole blocks of bytes"
        if not data.is_contiguous() or data.storage_offset() % block.alignment:
            return "the weight is not contiguous and aligned"
        return None

    def stock(self) -> Tensor:
        weight = self.decoder.stock(self.data)
        return weight if self.dtype is None else weight.to(self.dtype)

    def inputs(self) -> tuple[Tensor]:
        return (self.data,)

    def seeded(self, sizes: Mapping[str, int]) -> GgufCall:
        quant_type = self.decoder.quant_type
        block = FORMATS[quant_type]
        shape = (-(-sizes["values"] // _SEEDED_ROW), _SEEDED_ROW // block.values * block.nbytes)
        data = Seeds(self.data.device).like(self.data.new_empty(1, 2), shape)
        return replace(self, data=with_finite_scales(data, quant_type))

    def output(self, returned: Tensor) -> Tensor:
        return returned.view(-1, returned.size(-1))  # Outputs are compared by rows.
