"""One intercepted rotary embedding."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rocm_boost.calls.rope.form import Form
from rocm_boost.calls.rope.spec import RopeSpec
from rocm_boost.calls.seeds import Seeds
from rocm_boost.calls.words import dtype_name
from rocm_boost.dispatch.call import Call
from rocm_boost.hardware import devices

_REAL_TABLES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(slots=True)
class RopeCall(Call):
    x: Tensor
    cos: Tensor
    sin: Tensor | None
    """None if `cos` is complex, and so holds both."""
    form: Form

    def describe(self) -> RopeSpec:
        x, reason = self.x, self._why_unsupported()
        form = "complex" if self.sin is None else "halves" if self.form.halves else "neighbours"
        if self.cos.device != x.device:
            form += ", angles copied in"
        sizes = (0, 0) if reason else (x.numel(), x.size(-1))
        device = devices.get(x.get_device())
        return RopeSpec(device, dtype_name(x.dtype), *sizes, form, unsupported=reason)

    def _why_unsupported(self) -> str | None:
        x, tables, is_complex = self.x, self._tables(), self.sin is None
        if x.is_meta or x.numel() == 0 or any(table.is_meta for table in tables):
            return "no data"
        if x.ndim != 4 or x.size(3) % 2:
            return "an input that is not 4-D, or an odd head dim"
        rows = (x.size(self.form.token_dim), x.size(3) // 2 if is_complex else x.size(3))
        if any(table.shape not in (rows, (1, *rows), (len(x), *rows)) for table in tables):
            return "a table without a row for each token"
        for table in tables:
            if table.dtype not in ((torch.complex64,) if is_complex else _REAL_TABLES):
                return f"a table in {dtype_name(table.dtype)}"
            if is_complex and table.device != x.device:
                return "mixed devices"
        if 0 in x.stride() or any(tensor.stride(-1) != 1 for tensor in (x, *tables)):
            return "a broadcast input, or a last stride that is not 1"
        return None

    def _tables(self) -> tuple[Tensor, ...]:
        return (self.cos,) if self.sin is None else (self.cos, self.sin)

    def stock(self) -> Tensor:
        return self.form.function(self.x, self.cos if self.sin is None else (self.cos, self.sin))

    def inputs(self) -> tuple[Tensor, Tensor]:
        return self.x, self.cos.real

    def seeded(self, sizes: Mapping[str, int]) -> RopeCall:
        x, token_dim, seeds = self.x, self.form.token_dim, Seeds(self.x.device)
        shape = list(x.shape)
        shape[token_dim] = tokens = -(-sizes["values"] * x.size(token_dim) // x.numel())

        def like(table: Tensor) -> Tensor:
            rows = (*table.shape[:-2], tokens, x.size(3))
            if table.is_complex():
                return seeds.like(x.new_empty(rows, dtype=torch.float32)).view(table.dtype)
            return seeds.like(table, rows).to(table.device)

        sin = None if self.sin is None else like(self.sin)
        return replace(self, x=seeds.like(x, shape), cos=like(self.cos), sin=sin)
