"""What each route tells the patches about a call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from rocm_boost.hardware.devices import Device
from rocm_boost.tuning import sizes

HALF = ("bfloat16", "float16")
UNBOUNDED = 2**20
"""The length given to a call that is being traced, whose real length is not known yet."""


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _words(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)


def _heads(heads: int, kv_heads: int, head_dim: int) -> str:
    grouped = f"/{kv_heads}" if kv_heads != heads else ""
    return f"{heads}{grouped} heads of {head_dim}"


@dataclass(frozen=True)
class Attention:
    """A call of SDPA."""

    device: Device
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
    unusual: str | None = None
    """Why no speed-up may take the call: gradients, dropout, an odd shape, and so on."""
    backend: str = ""
    """The SDPA backend that torch would use, for calls large enough for it to matter."""
    backend_is_chosen: bool = False
    """The program has restricted or replaced SDPA's backends."""
    cannot_launch: bool = False
    """The fused kernel that torch would use does not work on this card."""
    oversized: bool = False
    """torch would use its math kernel, and the score matrix does not fit in memory."""
    recorded: bool = False
    """A dispatch mode sees torch's operations, and would not see a Triton kernel."""
    observed: bool = False
    """Such a mode, or the program's own SDPA, sees each call."""
    compiled: bool = False

    @property
    def shape(self) -> str:
        heads = _heads(self.heads, self.kv_heads, self.head_dim)
        return _words(self.dtype, heads, self.causal and "causal", self.masked and "masked")

    @property
    def size(self) -> str | None:
        flops = 4 * self.batch * self.heads * self.queries * self.keys * self.head_dim
        if flops < sizes.MIN_FLOPS or self.queries <= sizes.MAX_DECODE_TOKENS:
            return None
        return _words(
            sizes.of_sequences(self.batch, self.queries),
            2 * self.keys < self.queries and "fewer keys",
            self.keys > 2 * self.queries and "more keys",
            self.strided and "strided",
            self.backend_is_chosen and "backend chosen",
            f"against {self.backend}",
        )

    @property
    def example(self) -> str:
        return f"{self.batch} x {self.queries} queries, {self.keys} keys"


@dataclass(frozen=True)
class Prefill:
    """A launch of one of the hosts' Triton attention kernels."""

    device: Device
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
    unusual: str | None = None
    """Why no patch may take the launch."""
    extra: str | None = None
    """What the launch asks for beyond plain attention, so that only the host's kernel will do."""
    scale_factor: float = 1.0
    """Turns the scale that the kernel is handed into the softmax scale."""
    observed: bool = False
    compiled: bool = False

    @property
    def shape(self) -> str:
        heads = _heads(self.heads, self.kv_heads, self.head_dim)
        flags = (self.causal and "causal", self.windowed and "windowed", self.extra)
        return _words(self.dtype, heads, *flags)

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
class Matmul:
    """An [M, K] input times an [N, K] weight: a linear layer, or a quantised one's launch."""

    device: Device
    dtype: str
    m: int
    n: int
    k: int
    bias: bool = False
    group_size: int = 0
    zero_points: bool = False
    tile: Mapping[str, int] = field(default_factory=dict)
    unusual: str | None = None
    observed: bool = False
    compiled: bool = False

    @property
    def shape(self) -> str:
        return _words(
            self.dtype,
            f"N {self.n}, K {self.k}",
            self.bias and "bias",
            self.group_size and f"groups of {self.group_size}",
            self.zero_points and "zero points",
        )

    @property
    def size(self) -> str | None:
        if 2 * self.m * self.n * self.k < sizes.MIN_FLOPS or self.m < sizes.MIN_MATRIX_ROWS:
            return None
        return sizes.of_rows(self.m)

    @property
    def example(self) -> str:
        return f"M {self.m}"
