"""What a patch may know of an SDPA call."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from rocm_boost.calls import words
from rocm_boost.dispatch.call import Spec
from rocm_boost.tuning import sizes

UNBOUNDED = 2**20
"""The length given to a call that is being traced, whose real length is not known yet."""
BACKEND_CHOSEN = "the program has chosen SDPA's backend"
UNSUPPORTED_MASK = "a mask that not all of SDPA's backends take"


class MaskKind(NamedTuple):
    """What decides how fast a mask is, besides its entries."""

    entry_bytes: int
    """1 for a boolean mask, and more for an additive one."""
    has_heads: bool
    has_rows: bool
    """Each query has a row of its own. Without, it is a mask of keys."""
    is_aligned: bool

    def __str__(self) -> str:
        entries = {1: "boolean", 2: "additive"}.get(self.entry_bytes, "float32")
        heads = " for each head" if self.has_heads else ""
        return f"{entries} mask of {'scores' if self.has_rows else 'keys'}{heads}"


@dataclass(frozen=True)
class SdpaSpec(Spec):
    dtype: str
    """The dtype that SDPA would compute in, which is autocast's when that is on."""
    head_dim: int
    batch: int = 1
    heads: int = 1
    kv_heads: int = 1
    queries: int = UNBOUNDED
    keys: int = UNBOUNDED
    masked: bool = False
    causal: bool = False
    strided: bool = False
    """A head's tokens are not next to each other in memory."""
    backend: str = ""
    """The SDPA backend that torch would use, for calls large enough for it to matter."""
    backend_is_chosen: bool = False
    """The program has switched some of SDPA's backends off, or has replaced SDPA."""
    cannot_launch: bool = False
    """The fused kernel that torch would use does not work on this card."""
    oversized: bool = False
    """torch would use its math kernel, and the score matrix does not fit in memory."""
    recorded: bool = False
    """A dispatch mode sees torch's operations, and would not see a Triton kernel."""
    mask: MaskKind | None = None
    """None also for an unsupported mask, and for a traced one whose layout is not known."""
    unsupported_mask: bool = False
    """Some of SDPA's backends refuse it, so only SDPA itself can say what it means."""

    @property
    def shape(self) -> str:
        heads = words.heads(self.heads, self.kv_heads, self.head_dim)
        # Results that are stored under "masked" are for any mask, so no `MaskKind` may read so.
        mask = self.masked and str(self.mask or "masked")
        return words.listed(self.dtype, heads, self.causal and "causal", mask)

    @property
    def size(self) -> str | None:
        if self.is_decode_step:
            if not sizes.repays_a_trial(decode_bytes=self._operand_bytes, replayed=self.replayed):
                return None
            lengths = sizes.of_decode(self.batch, self.queries, self.keys)
        else:
            flops = 4 * self.heads * self.head_dim * self.work
            if not sizes.repays_a_trial(flops=flops, replayed=self.replayed):
                return None
            lengths = words.listed(
                sizes.of_sequences(self.batch, self.queries),
                2 * self.keys < self.queries and "fewer keys",
                self.keys > 2 * self.queries and "more keys",
            )
        return words.listed(
            lengths,
            self.strided and "strided",
            self.mask is not None and not self.mask.is_aligned and "mask unaligned",
            self.backend_is_chosen and "backend chosen",
            f"against {self.backend}",
        )

    @property
    def example(self) -> str:
        return f"{self.batch} x {self.queries} queries, {self.keys} keys"

    @property
    def is_decode_step(self) -> bool:
        return self.queries <= sizes.MAX_DECODE_TOKENS

    @property
    def sizes(self) -> dict[str, int]:
        return {"queries": self.queries, "keys": self.keys, "batch": self.batch}

    @property
    def nbytes(self) -> int:
        if (mask := self.mask) is None:
            return self._operand_bytes
        rows = (self.heads if mask.has_heads else 1) * (self.queries if mask.has_rows else 1)
        return self._operand_bytes + self.batch * rows * self.keys * mask.entry_bytes

    @property
    def _operand_bytes(self) -> int:
        rows = self.heads * self.queries + self.kv_heads * self.keys
        return 4 * self.batch * rows * self.head_dim  # Two tensors of each size, in 16 bits.
