"""What a patch may know of a Triton launch. Kernels of one kind name their arguments alike."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rocm_boost.calls import words
from rocm_boost.calls.matmul import MatmulSpec
from rocm_boost.dispatch.call import Spec
from rocm_boost.hardware import devices
from rocm_boost.tuning import sizes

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
        if self.longest <= sizes.MAX_DECODE_TOKENS:
            # Only the GPU knows how much cache it reads. If that is little, an eager call's time is
            # all Python, so only a replayed call gets a trial.
            return sizes.of_decode(self.sequences, self.longest) if self.replayed else None
        flops = 4 * self.work * self.heads * self.head_dim
        repays = sizes.repays_a_trial(flops=flops, replayed=self.replayed)
        return sizes.of_sequences(self.sequences, self.longest) if repays else None

    @property
    def sizes(self) -> dict[str, int]:
        return {"longest": self.longest, "tokens": self.tokens, "sequences": self.sequences}

    @property
    def work(self) -> int:
        return self.tokens * self.longest

    @property
    def nbytes(self) -> int:
        return 4 * self.tokens * (self.heads + 2 * self.kv_heads) * self.head_dim

    def resized(self, name: str, value: int) -> PrefillSpec:
        """The count of tokens is kept to what so many sequences of such a length can hold."""
        longest, tokens, sequences = {**self.sizes, name: value}.values()
        tokens = min(max(tokens, longest + sequences - 1), longest * sequences)
        return dataclasses.replace(self, longest=longest, tokens=tokens, sequences=sequences)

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

    @property
    def size(self) -> str | None:
        return _against(self.tile, super().size) if self.upstream else super().size


@dataclass(frozen=True)
class W4a16Spec(MatmulSpec):
    """16-bit activations times 4-bit weights."""

    group_size: int
    zero_points: bool
    upstream: str | None = None
    """Says so if the host has tuned this launch itself."""
    tile: Mapping[str, int] = field(default_factory=dict, hash=False)
    """What the host was about to launch, under our parameters' names."""

    @property
    def size(self) -> str | None:
        return _against(self.tile, super().size) if self.upstream else super().size

    @property
    def shape(self) -> str:
        groups = self.group_size and f"groups of {self.group_size}"
        return words.listed(super().shape, groups, self.zero_points and "zero points")

    @property
    def weight_bytes(self) -> int:
        return self.n * self.k // 2


def _against(tile: Mapping[str, int], size: str | None) -> str | None:
    """A host's table may change tiles within a size, and a win holds only against one of them."""
    return size and f"{size}, against {'x'.join(str(n) for n in tile.values() if n)}"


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
