"""What a patch may know of attention over a paged cache.

Only the GPU knows how long each sequence is, and one graph serves every length. So no class goes by
the context. A trial times a long one, and checks the winner on a short one.
"""

from __future__ import annotations

import dataclasses
from dataclasses import KW_ONLY, dataclass

from rocm_boost.calls import words
from rocm_boost.calls.launch.specs import PrefillSpec
from rocm_boost.ops.tiles import MAX_DECODE_QUERIES
from rocm_boost.tuning import sizes

SEEDED_CACHE_BYTES = 64 * 2**20
"""Seeded sequences share their pages beyond this, since a server leaves little memory free."""
_SHORT_PREFILL = 256
ONE_SEQUENCE = {"longest": 1, "tokens": 1, "sequences": 1}
STEPS_OUTSIDE_GRAPHS = tuple(
    {"longest": longest, "tokens": longest + 3, "sequences": 4} for longest in (2048, 128, 4, 1)
)
"""One of each class: a prompt or the end of one, beside three sequences that decode."""

# The counts of cached tokens that a trial seeds.
_BATCH_CONTEXT = 32768
_LEAST_CONTEXT, _LONG_CONTEXT, _SHORT_DECODE_CONTEXT = 1024, 8192, 512


@dataclass(frozen=True)
class PagedAttentionSpec(PrefillSpec):
    _: KW_ONLY
    cache: str = ""
    """Its layout and pages, in words. The host picks its kernel by them."""
    window: int = 0
    has_softcap: bool = False
    has_sinks: bool = False
    is_long_context: bool = False
    """The host expects more keys than its fastest kernel takes."""
    is_short: bool = False
    """For a trial: the seeded sequences have few cached tokens, or none."""

    @property
    def is_decode(self) -> bool:
        return self.longest <= MAX_DECODE_QUERIES

    @property
    def shape(self) -> str:
        return words.listed(
            self.dtype,
            words.heads(self.heads, self.kv_heads, self.head_dim),
            self.cache,
            self.window and f"window of {self.window}",
            self.has_softcap and "soft cap",
            self.has_sinks and "sinks",
        )

    @property
    def size(self) -> str:
        """There are few classes, because a server's start waits for their trials."""
        if not self.is_decode:
            side = "up to" if self.longest <= _SHORT_PREFILL else "over"
            return f"prefill of {side} {_SHORT_PREFILL} tokens"
        step = sizes.of_decode(self.sequences if self.replayed else None, self.longest)
        return words.listed(step, self.is_long_context and "vast context")

    @property
    def context(self) -> int:
        """The most cached tokens of any seeded sequence but the first."""
        if self.is_short:
            return _SHORT_DECODE_CONTEXT if self.is_decode else 0
        share = max(_BATCH_CONTEXT // self.sequences, _LEAST_CONTEXT)
        return share if self.is_decode else min(share, _LONG_CONTEXT)

    @property
    def first_context(self) -> int:
        """Real batches are uneven, and one long sequence can keep a whole GPU waiting."""
        return self.context if self.is_short else max(self.context, _LONG_CONTEXT)

    @property
    def seeded_sizes(self) -> dict[str, int]:
        return {**self.sizes, "context": self.context, "first_context": self.first_context}

    def lookalikes(self) -> list[PagedAttentionSpec]:
        return [dataclasses.replace(self, is_short=True)]

    @property
    def work(self) -> int:
        keys = self.longest + self.context
        return self.tokens * min(keys, self.window or keys)

    @property
    def nbytes(self) -> int:
        keys = self.tokens + self.first_context + (self.sequences - 1) * self.context
        return super().nbytes + min(8 * keys * self.kv_heads * self.head_dim, SEEDED_CACHE_BYTES)

    @property
    def example(self) -> str:
        return f"{super().example}, after {self.first_context} cached"
