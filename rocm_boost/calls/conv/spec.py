"""What a patch may go by in a 3-D convolution."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import ClassVar

from rocm_boost.calls.words import listed
from rocm_boost.dispatch.call import Spec
from rocm_boost.ops.conv_geometry import Geometry, Triple
from rocm_boost.tuning import sizes

_GFLOPS = (8, 32, 128)
_FEWEST_OUTPUTS = 64
"""A layer with fewer output channels is bound by what it reads, and takes about as long."""
_SAMPLE_FLOPS_PER_UNIT = 10**9
"""For each compute unit: enough to fill a GPU, in some milliseconds."""
_SAMPLE_BYTES = 2**31
_SHRINKING = (("height", 16), ("batch", 1), ("frames", 4), ("frames", 1), ("height", 2))
"""Which size is halved next, and how far. The width stays, since it decides how rows are loaded."""


@dataclass(frozen=True)
class Conv3dSpec(Spec):
    is_sampled: ClassVar[bool] = True

    dtype: str = ""
    channels: int = 0
    out_channels: int = 0
    kernel: Triple = (1, 1, 1)
    geometry: Geometry = Geometry()  # noqa: RUF009 - A tuple.
    batch: int = 0
    frames: int = 0
    height: int = 0
    width: int = 0
    cached_frames: int = 0
    """Those that a causal layer has kept from its last call, and puts in front."""
    border: int = 0
    """Rows and columns that a causal layer adds on each side, of other values than zeros."""
    backend: str = ""
    """The library that torch would call."""
    is_input_channels_last: bool = False
    channels_last: bool = False
    """The layout of the stock call's output."""
    allows_tf32: bool = False
    oversized: bool = False
    """Such a call has run out of memory."""
    unrepairable: str | None = None
    """Why not even a repair may take the call. The other fields are then placeholders."""

    @property
    def input_size(self) -> Triple:
        added = 2 * self.border
        return self.cached_frames + self.frames, self.height + added, self.width + added

    @property
    def output_size(self) -> Triple:
        return self.geometry.output_size(self.input_size, self.kernel)

    @property
    def positions(self) -> int:
        return self.batch * math.prod(self.output_size)

    @property
    def is_patchwise(self) -> bool:
        """Whether it is a patch embedding, which reads each input once."""
        return self.kernel == self.geometry.stride and self.geometry.dilation == (1, 1, 1)

    @property
    def shape(self) -> str:
        stride, _, dilation, causal_padding = self.geometry
        inner = self.channels if self.is_input_channels_last else self.input_size[2]
        return listed(
            self.dtype,
            self.dtype == "float32" and not self.allows_tf32 and "without TF32",
            f"{self.channels} to {self.out_channels} channels",
            f"kernel {_by(self.kernel)}",
            stride != (1, 1, 1) and f"stride {_by(stride)}",
            dilation != (1, 1, 1) and f"dilation {_by(dilation)}",
            causal_padding and self.input_size[0] == 1 and "first frame",
            self.is_input_channels_last and "channels last",
            self.channels_last != self.is_input_channels_last and "output reordered",
            inner % 8 and ("odd rows" if inner % 2 else "unaligned rows"),
            f"against {self.backend}",
            self.oversized and "which cannot fit",
        )

    @property
    def size(self) -> str | None:
        if not sizes.repays_a_trial(flops=self.work, replayed=self.replayed):
            return None
        return f"{sizes.bucket(-(-self.work // 10**9), _GFLOPS)} GFLOP"

    @property
    def has_run_out(self) -> bool:
        return self.oversized

    @property
    def stock_bytes(self) -> int:
        """The stock call may unfold its whole input."""
        return self._unfolded * self._itemsize + self.nbytes

    @property
    def example(self) -> str:
        return f"input of {_by((self.batch, self.frames, self.height, self.width))}"

    @property
    def sizes(self) -> dict[str, int]:
        return {"positions": self.positions}

    @property
    def seeded_sizes(self) -> dict[str, int]:
        return {"batch": self.batch, "frames": self.frames, "height": self.height}

    @property
    def work(self) -> int:
        return 2 * self._unfolded * max(self.out_channels, _FEWEST_OUTPUTS)

    @property
    def nbytes(self) -> int:
        inputs = self.batch * self.channels * math.prod(self.input_size)
        return (inputs + self.positions * self.out_channels) * self._itemsize

    def sample(self, free_bytes: int) -> Conv3dSpec:
        flops = _SAMPLE_FLOPS_PER_UNIT * max(self.device.compute_units, 16)
        room, spec = min(free_bytes // 4, _SAMPLE_BYTES), self
        for name, least in _SHRINKING:
            while spec.work > flops or spec.stock_bytes > room:
                half = -(-getattr(spec, name) // 2)
                smaller = dataclasses.replace(spec, **{name: half})
                is_valid = min(smaller.output_size) > 0 and smaller.height > self.border
                if half < least or smaller == spec or not is_valid:
                    break
                spec = smaller
        return spec

    @property
    def _unfolded(self) -> int:
        return self.positions * self.channels * math.prod(self.kernel)

    @property
    def _itemsize(self) -> int:
        return 2 if self.dtype.endswith("16") else 4


def _by(numbers: Triple) -> str:
    return "x".join(map(str, numbers))
