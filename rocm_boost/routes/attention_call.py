"""One intercepted call of SDPA."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from rocm_boost.hardware import devices
from rocm_boost.ops.unfused import unfused_attention
from rocm_boost.routes import context
from rocm_boost.routes.attention_backends import backend_is_chosen, is_sdpa_replaced, math_backend
from rocm_boost.routes.facts import Attention, dtype_name

HOST_ONLY = "context parallelism, or another feature of the host's"
_MATH_BYTES_PER_SCORE = 10  # Measured: the math kernel holds about 2.4 fp32 score matrices.
_SLICE_ROWS = 1024


@dataclass(slots=True)
class AttentionCall:
    """The arguments as SDPA takes them, `[batch, heads, tokens, head_dim]`, whatever the host's."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    dropout_p: float
    causal: bool
    scale: float | None
    grouped: bool
    circumstance: str | None
    host_call: Callable[[], Tensor] | None = None
    """Set where the host does more than call SDPA, so that only it can make the call."""
    unknown: Mapping[str, Any] | None = None
    """Keywords of a later torch, which only SDPA itself can honour."""

    def stock(self) -> Tensor:
        return self.host_call() if self.host_call else self.sdpa(*self.inputs())

    def sdpa(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """This call on other tensors."""
        # Only what differs from SDPA's defaults: a program's own SDPA may know few keywords.
        options = dict(self.unknown or {})
        if self.mask is not None:
            options["attn_mask"] = self.mask
        if self.dropout_p:
            options["dropout_p"] = self.dropout_p
        if self.causal:
            options["is_causal"] = self.causal
        if self.scale is not None:
            options["scale"] = self.scale
        if self.grouped:
            options["enable_gqa"] = self.grouped
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, **options)

    def unfused(self, rows: int | None) -> Tensor:
        """This call's result, without the fused kernel."""
        if self.circumstance in (context.WATCHED, HOST_ONLY):
            # Perturbed Attention Guidance, for one, works by catching the SDPA call.
            with math_backend():
                return self.stock()
        arguments = (*self.inputs(), self.mask, self.dropout_p, self.causal, self.scale)
        if self.circumstance != context.TRACED or torch.compiler.is_compiling():
            return unfused_attention(*arguments, self.grouped, rows=rows)
        with warnings.catch_warnings():
            # The sizes that it reads are fixed by the model, so a trace may keep them.
            warnings.simplefilter("ignore", torch.jit.TracerWarning)  # type: ignore[attr-defined]
            return unfused_attention(*arguments, self.grouped, rows=None)

    def cast(self) -> AttentionCall:
        """Make the tensors what autocast would hand to SDPA."""
        if self.circumstance not in (context.WATCHED, HOST_ONLY):
            self.query, self.key, self.value = map(context.as_autocast_would, self.inputs())
            self.mask = None if self.mask is None else context.as_autocast_would(self.mask)
        return self

    def describe(self, compiled: bool) -> Attention:
        query, key = self.query, self.key
        device = devices.get(query.get_device())
        dtype = dtype_name(context.autocast_dtype(query) or query.dtype)
        head_dim = context.last_size(query)
        recorded = self.circumstance == context.RECORDED
        if unusual := (None if recorded else self.circumstance) or self._oddity():
            return Attention(device, dtype, head_dim, unusual=unusual, compiled=compiled)
        facts = Attention(
            device,
            dtype,
            head_dim,
            batch=query.size(0),
            heads=query.size(1),
            kv_heads=key.size(1),
            queries=query.size(2),
            keys=key.size(2),
            masked=self.mask is not None,
            causal=bool(self.causal),
            strided=any(t.stride(2) != head_dim for t in self.inputs()),
            backend_is_chosen=backend_is_chosen(),
            recorded=recorded,
            observed=recorded or is_sdpa_replaced(),
            compiled=compiled,
        )
        if facts.observed or not (facts.size and device.is_gpu):
            return facts
        backend = self._backend()
        # A class of its own, so that a "no" from a call that fitted cannot doom this one.
        may_ask = backend == "math" and not compiled and not devices.is_capturing()
        if may_ask and self.slice_if_oversized(devices.free_memory(device.index)):
            backend += ", which cannot fit"
        return dataclasses.replace(facts, backend=backend)

    def _oddity(self) -> str | None:
        query, key, value = self.inputs()
        if self.dropout_p:
            return "dropout"
        if query.is_meta or query.numel() == 0 or key.numel() == 0:
            return "no data"
        return None if is_regular(query, key, value, self.grouped) else "an unusual shape"

    def _backend(self) -> str:
        try:
            choice = torch._fused_sdp_choice(
                *self.inputs(),
                self.mask,
                0.0,
                bool(self.causal),
                scale=self.scale,
                enable_gqa=bool(self.grouped),
            )
        except (RuntimeError, TypeError):  # The stock call will say why.
            return "no backend"
        return SDPBackend(choice).name.lower().removesuffix("_attention")

    # What a trial needs.

    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    def rehearsal(self) -> AttentionCall:
        return self

    def output(self, returned: Any) -> Any:
        return returned

    def race_bytes(self) -> int:
        """Two outputs, and copies of the inputs."""
        return self.query.element_size() * (3 * self.query.numel() + 2 * self.key.numel())

    def slice_if_oversized(self, free_bytes: int) -> AttentionCall | None:
        needed = math.prod(self.query.shape[:3]) * self.key.size(2) * _MATH_BYTES_PER_SCORE
        if needed <= free_bytes or self.mask is not None or self._backend() != "math":
            return None
        # The first queries, because SDPA counts causal positions from there.
        rows = min(_SLICE_ROWS, self.query.size(2) * free_bytes // (4 * needed))
        return dataclasses.replace(self, query=self.query[:, :, : max(rows, 1)])


def is_regular(query: Tensor, key: Tensor, value: Tensor, grouped: bool, heads_at: int = 1) -> bool:
    """Four dimensions, nothing broadcast, and one head dim."""
    if not query.ndim == key.ndim == 4 or key.shape != value.shape:
        return False
    if query.size(0) != key.size(0) or query.size(3) != key.size(3):
        return False
    heads, kv_heads = query.size(heads_at), key.size(heads_at)
    return heads == kv_heads or (grouped and kv_heads > 0 and heads % kv_heads == 0)


def swap_layout(tensor: Tensor) -> Tensor:
    """Between token-major and head-major. Like Diffusers, it refuses all but four dimensions."""
    return tensor.permute(0, 2, 1, 3)
