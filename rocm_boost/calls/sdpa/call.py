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

from rocm_boost.calls import context
from rocm_boost.calls.sdpa import masks, rescue
from rocm_boost.calls.sdpa.backends import backend_is_chosen, math_backend
from rocm_boost.calls.sdpa.spec import SdpaSpec
from rocm_boost.calls.sdpa.stock import SDPA, Sdpa, below_the_site, by_shortcut, kernels_of_ours
from rocm_boost.calls.seeds import Seeds, query_std
from rocm_boost.calls.words import dtype_name
from rocm_boost.dispatch.call import Call
from rocm_boost.hardware import devices
from rocm_boost.hardware.devices import Device
from rocm_boost.ops.attention_mask_layout import part_of
from rocm_boost.ops.launch_check import backend_for
from rocm_boost.ops.unfused import unfused_attention
from rocm_boost.tuning import conditions
from rocm_boost.tuning.trial_call import Runner

UNKNOWN_KEYWORD = "a keyword that only SDPA itself knows"
"""One more restriction, beside those of `context`."""
_WHOLE_CALLS = frozenset({context.WATCHED, UNKNOWN_KEYWORD})
"""Restrictions under which SDPA must be called, once and with the program's own arguments."""
UNSIZED = _WHOLE_CALLS | {context.TRACED}
"""Restrictions under which a call's lengths are not to be read."""

_MATH_BYTES_PER_SCORE = 10  # Measured: the math kernel holds about 2.4 fp32 score matrices.
_SLICE_ROWS = 1024
_SAMPLE_ROWS, _SAMPLE_KV_HEADS = 192, 2
_TOO_SLOW_TO_RACE = 1e12
"""FLOPs. Written out in fp32, that many take a Radeon a good part of a second."""
_SMALLEST_PIECE, _SMALL_PIECE, _LARGEST_PIECE = 2**20, 2**22, 2**26
"""Scores that the written-out form holds at once. Each takes some 12 bytes."""


@dataclass(slots=True)
class SdpaCall(Call):
    """The arguments as SDPA takes them, `[batch, heads, tokens, head_dim]`."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    dropout_p: float
    causal: bool
    scale: float | None
    grouped: bool
    restriction: str | None
    """What keeps the call from being plain eager inference, if anything does."""
    function: Sdpa
    """What the host was about to call: torch's SDPA, or the program's replacement."""
    unknown: Mapping[str, Any] | None = None
    """Keywords of a later torch, which only SDPA itself can honour."""
    compiled: bool = False
    """The call comes through our op in a compiled graph."""
    # What `preflight` has found. `oversized` is None unless the free memory has decided.
    may_need_rescue: bool = False
    cannot_launch: bool = False
    oversized: bool | None = None

    @property
    def is_replaced(self) -> bool:
        return self.function is not SDPA and self.function is not below_the_site

    @property
    def is_sized(self) -> bool:
        return self.restriction not in UNSIZED

    def stock(self) -> Tensor:
        return self.sdpa(*self.inputs())

    def sdpa(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """This call on other tensors."""
        is_plain = self.restriction is None and self.function is SDPA
        if is_plain and kernels_of_ours and not context.is_any_autocast_on():
            # So that a trial times the stock call as a declined one is made.
            rest = (self.mask, self.dropout_p, self.causal, self.scale, self.grouped)
            if (output := by_shortcut(query, key, value, *rest)) is not None:
                return output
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
        return self.function(query, key, value, **options)

    def unfused(self, rows: int | None, *, oversized: bool = False) -> Tensor:
        """This call's result, without the fused kernel."""
        # Perturbed Attention Guidance, for one, works by catching the SDPA call.
        if self.restriction in _WHOLE_CALLS or self.is_replaced:
            with math_backend():
                return self.stock()
        arguments = (*self.inputs(), self.mask, self.dropout_p, self.causal, self.scale)
        if rows is None:
            return unfused_attention(*arguments, self.grouped, rows=None)
        if self.restriction == context.TRACED:
            with warnings.catch_warnings():
                # The sizes that it reads are fixed by the model, so a trace may keep them.
                warnings.simplefilter("ignore", torch.jit.TracerWarning)  # type: ignore[attr-defined]
                return unfused_attention(*arguments, self.grouped, rows=None)
        has_gradients = self.restriction == context.GRADIENTS
        if not (has_gradients or self.dropout_p):
            return unfused_attention(
                *arguments, self.grouped, rows=rows, scores=self._scores_at_once(rows)
            )
        # Not sized by the free memory: checkpointing repeats the call, and needs the same pieces.
        scores = _SMALL_PIECE if oversized else None
        return unfused_attention(
            *arguments,
            self.grouped,
            rows=rows,
            scores=scores,
            recompute=oversized and has_gradients,
        )

    def _scores_at_once(self, rows: int) -> int:
        index = self.query.get_device()
        wanted = (
            math.prod(self.query.shape[:-2]) * min(rows, self.query.size(-2)) * self.key.size(-2)
        )
        if wanted <= _SMALL_PIECE or index == devices.CPU or devices.is_capturing():
            return _LARGEST_PIECE
        # A power of two, so that the pieces, and so the last bits, seldom change between calls.
        room = max(devices.free_memory(index) // 64, _SMALLEST_PIECE)
        return min(2 ** (room.bit_length() - 1), _LARGEST_PIECE)

    def cast(self) -> SdpaCall:
        """Make the tensors what autocast would hand to SDPA."""
        if self.restriction not in _WHOLE_CALLS:
            self.query, self.key, self.value = map(context.as_autocast_would, self.inputs())
            self.mask = None if self.mask is None else context.as_autocast_would(self.mask)
        return self

    def preflight(
        self, can_rescue: Callable[[Device], bool], run_as: rescue.RunAs
    ) -> Runner | None:
        device = devices.get(self.query.get_device())
        is_due = self.oversized is None and can_rescue(device)
        return rescue.preflight(self, device, run_as) if is_due else None

    def like_stock(self, plan: Runner) -> Runner:
        """A program may `view` the output. Patches lay it out like the query, as flash does."""
        # Our op lays a compiled call's output out itself.
        if self.compiled or self.is_replaced or not self.is_sized:
            return plan
        backend = self.backend()
        if backend == "math":
            return lambda call: plan(call).contiguous()
        if backend == "efficient" and not self.query.transpose(1, 2).is_contiguous():
            return lambda call: plan(call).transpose(1, 2).contiguous().transpose(1, 2)
        return plan

    def describe(self) -> SdpaSpec:
        query, key = self.query, self.key
        device, head_dim = devices.get(query.get_device()), context.last_size(query)
        recorded = self.restriction == context.RECORDED
        fields: dict[str, Any] = {
            "dtype": dtype_name(context.autocast_dtype(query) or query.dtype),
            "head_dim": head_dim,
            "may_need_rescue": self.may_need_rescue,
            "cannot_launch": self.cannot_launch,
            "oversized": bool(self.oversized),
        }
        if reason := (None if recorded else self.restriction) or self._why_unsupported():
            return SdpaSpec(device, unsupported=reason, **fields)
        unsupported_mask = self._has_unsupported_mask()
        spec = SdpaSpec(
            device,
            batch=query.size(0),
            heads=query.size(1),
            kv_heads=key.size(1),
            queries=query.size(2),
            keys=key.size(2),
            masked=self.mask is not None,
            mask=None if self.mask is None or unsupported_mask else masks.kind_of(self.mask),
            unsupported_mask=unsupported_mask,
            causal=bool(self.causal),
            strided=any(t.stride(2) != head_dim for t in self.inputs()),
            backend_is_chosen=self.is_replaced or backend_is_chosen(),
            recorded=recorded,
            observed=recorded or self.is_replaced,
            **fields,
        )
        has_a_class = dataclasses.replace(spec, replayed=True).size  # In a graph, at least.
        if spec.observed or not (has_a_class and device.is_gpu):
            return spec
        backend = self.backend()
        # A call that cannot fit gets a class of its own. Otherwise a "no" that was measured on a
        # smaller call would let it run out of memory.
        may_ask = backend == "math" and not devices.is_capturing()
        if may_ask and self.slice_if_oversized(devices.free_memory(device.index)):
            backend += ", which cannot fit"
        return dataclasses.replace(spec, backend=backend)

    def _why_unsupported(self) -> str | None:
        query, key, value = self.inputs()
        if self.dropout_p:
            return "dropout"
        if query.is_meta or query.numel() == 0 or key.numel() == 0:
            return "no data"
        return (
            None
            if is_regular(query, key, value, self.grouped)
            else "not 4-D, or broadcast, or unequal head dims"
        )

    def _has_unsupported_mask(self) -> bool:
        if self.mask is None:
            return False
        # The math kernel refuses a mask in a causal call.
        return bool(self.causal) or not masks.fits(self.mask, self.query, self.key)

    def backend(self) -> str:
        return backend_for(*self.inputs(), self.mask, bool(self.causal), bool(self.grouped))

    def math_bytes(self) -> int:
        """The memory that torch's math kernel would take."""
        return math_bytes(self.query, self.key)

    # What a trial needs.

    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    def seeded(self, sizes: Mapping[str, int]) -> SdpaCall:
        """Sizes that are not given stay as they are."""
        batch, heads, queries, head_dim = self.query.shape
        own = {"batch": batch, "queries": queries, "keys": self.key.size(2)}
        batch, queries, keys = {**own, **sizes}.values()
        # Without sizes, this is a slice of a call that does not fit. With the slice's gaps, the
        # seeded tensors would be as large as the whole call's.
        seeds, mask = Seeds(self.query.device, keeps_gaps=bool(sizes)), self.mask
        std = query_std(self.scale, head_dim)
        query = seeds.like(self.query, (batch, heads, queries, head_dim), std)
        shape = (batch, self.key.size(1), keys, head_dim)
        key, value = (seeds.like(tensor, shape) for tensor in (self.key, self.value))
        if mask is not None:
            mask = masks.seeded(seeds, mask, (batch, heads, queries, keys))
        return dataclasses.replace(self, query=query, key=key, value=value, mask=mask)

    def slice_if_oversized(self, free_bytes: int) -> SdpaCall | None:
        needed = self.math_bytes()
        if needed <= free_bytes or self._has_unsupported_mask() or self.backend() != "math":
            return None
        # The first queries, because SDPA counts causal positions from there.
        rows = min(_SLICE_ROWS, self.query.size(2) * free_bytes // (4 * needed))
        return self._of_queries(slice(None), slice(None), slice(max(rows, 1)))

    def slice_under_repair(self, free_bytes: int) -> SdpaCall | None:
        """Part of the call to check candidates on, if the repair costs too much to race."""
        is_slow = 4 * self.query.numel() * self.key.size(2) > _TOO_SLOW_TO_RACE
        if not (is_slow or conditions.is_paused() or self.slice_if_oversized(free_bytes)):
            return None
        group = self.query.size(1) // self.key.size(1)
        part = self._of_queries(slice(1), slice(_SAMPLE_KV_HEADS * group), slice(_SAMPLE_ROWS))
        key, value = (tensor[:1, :_SAMPLE_KV_HEADS] for tensor in (self.key, self.value))
        return dataclasses.replace(part, key=key, value=value)

    def _of_queries(self, *parts: slice) -> SdpaCall:
        mask = None if self.mask is None else part_of(self.mask, *parts)
        return dataclasses.replace(self, query=self.query[parts], mask=mask)


def math_bytes(query: Tensor, key: Tensor) -> int:
    if min(query.ndim, key.ndim) < 2 or query.size(-1) == 0:
        return 0
    return query.numel() // query.size(-1) * key.size(-2) * _MATH_BYTES_PER_SCORE


def is_regular(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> bool:
    """Four dimensions, nothing broadcast, and one head dim."""
    if not query.ndim == key.ndim == 4 or key.shape != value.shape:
        return False
    if query.size(0) != key.size(0) or query.size(3) != key.size(3):
        return False
    heads, kv_heads = query.size(1), key.size(1)
    return heads == kv_heads or (grouped and kv_heads > 0 and heads % kv_heads == 0)
