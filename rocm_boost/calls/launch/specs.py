"""What a patch may know of a Triton launch. Kernels of one kind name their arguments alike."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rocm_boost.calls import words
from rocm_boost.calls.matmul import MatmulSpec
from rocm_boost.dispatch.call import Spec
from rocm_boost.hardware import devices
from rocm_boost.tuning import sizes

BATCH_INVARIANT = "batch-invariant mode"
UNKNOWN_GRID = "a grid that we do not know"


@dataclass(frozen=True)
class PrefillSpec(Spec):
    """What the kinds of attention launch share."""

    dtype: str
    heads: int
    kv_heads: int
    head_dim: int
    tokens: int
    sequences: int
    longest: int
    """The longest query in the batch, rounded up to a tile where the host tells no more."""
    causal: bool
    windowed: bool
    tile: Mapping[str, int] = field(default_factory=dict)
    """What the host was about to launch, under our parameters' names."""

    @property
    def shape(self) -> str:
        heads = words.heads(self.heads, self.kv_heads, self.head_dim)
        return words.listed(
            self.dtype, heads, self.causal and "causal", self.windowed and "windowed"
        )

    @property
    def size(self) -> str | None:
        flops = 4 * self.tokens * self.longest * self.heads * self.head_dim
        if flops < sizes.MIN_FLOPS or self.longest <= sizes.MAX_DECODE_TOKENS:
            return None
        return sizes.of_sequences(self.sequences, self.longest)

    @property
    def example(self) -> str:
        return f"{self.tokens} tokens in {self.sequences}, longest {self.longest}"


@dataclass(frozen=True)
class PackedPrefillSpec(PrefillSpec):
    """Attention over sequences laid end to end, with no cache."""

    needs_hosts_kernel: str | None = None
    """What the launch asks for beyond plain attention, if anything."""
    needs_hosts_tile: str | None = None
    """Why this kernel would go wrong with a narrower tile, if it would."""
    scale_factor: float = 1.0
    """Turns the scale that the kernel is handed into the softmax scale."""

    @property
    def shape(self) -> str:
        return words.listed(super().shape, self.needs_hosts_kernel)


@dataclass(frozen=True)
class PagedPrefillSpec(PrefillSpec):
    """Attention of new tokens over themselves and a paged cache."""


@dataclass(frozen=True)
class UnifiedAttentionSpec(PrefillSpec):
    """Prefill and decode in one launch, over a paged cache that already holds the new tokens."""

    upstream: str | None = None
    """Says so if the host has tuned this launch itself."""


@dataclass(frozen=True)
class W4a16Spec(MatmulSpec):
    """16-bit activations times 4-bit weights."""

    group_size: int
    zero_points: bool
    upstream: str | None = None
    """Says so if the host has tuned this launch itself."""

    @property
    def shape(self) -> str:
        groups = self.group_size and f"groups of {self.group_size}"
        return words.listed(super().shape, groups, self.zero_points and "zero points")


def query_fields(query: Any, kv_heads: int) -> dict[str, Any]:
    """The fields of a `PrefillSpec` that a `[tokens, heads, head_dim]` query gives."""
    tokens, heads, head_dim = query.shape
    return {
        "device": devices.get(query.get_device()),
        "dtype": words.dtype_name(query.dtype),
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "tokens": tokens,
    }


def first_of(*reasons: object) -> str | None:
    return next((str(reason) for reason in reasons if reason), None)
