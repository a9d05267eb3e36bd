"""The sizes of a 3-D convolution. Nothing here needs torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

Triple = tuple[int, ...]
"""For frames, rows and columns."""
MAX_AREA = 2**30
"""Our kernel counts the positions of one frame in 32 bits."""
_MAX_FOLDED_GAP = 4


class Geometry(NamedTuple):
    stride: Triple = (1, 1, 1)
    padding: Triple = (0, 0, 0)
    dilation: Triple = (1, 1, 1)
    causal_padding: int = 0
    """Further frames of zeros, in front only."""

    @property
    def front(self) -> int:
        return self.padding[0] + self.causal_padding

    def output_size(self, size: Sequence[int], kernel: Sequence[int]) -> Triple:
        padded = (size[0] + self.causal_padding, *size[1:])
        axes = zip(padded, kernel, self.stride, self.padding, self.dilation, strict=True)
        return tuple((n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in axes)

    def is_folded(self, kernel: Sequence[int]) -> bool:
        """Whether our kernel multiplies one loaded row by all of its taps."""
        gap = self.dilation[2]
        return kernel[2] == 3 and self.stride[2] == 1 and self.padding[2] <= gap <= _MAX_FOLDED_GAP

    def real_taps(self, frame: int, frames: int, depth: int) -> dict[int, int]:
        """For one output frame: the input frame under each temporal tap that meets no padding."""
        under = (frame * self.stride[0] - self.front + self.dilation[0] * t for t in range(depth))
        return {tap: source for tap, source in enumerate(under) if 0 <= source < frames}

    def why_invalid(self, x: Sequence[int], weight: Sequence[int]) -> str | None:
        """Given the shapes of the input and the weight."""
        if len(x) != 5 or len(weight) != 5 or x[1] != weight[1]:
            return (
                "expected x [batch, C, frames, height, width] and weight [K, C, ., ., .]: "
                f"got {tuple(x)} and {tuple(weight)}"
            )
        if not len(self.stride) == len(self.padding) == len(self.dilation) == 3:
            return "stride, padding and dilation take one number or three"
        if min(*self.stride, *self.dilation) < 1 or min(*self.padding, self.causal_padding) < 0:
            return "stride and dilation must be positive, and padding cannot be negative"
        if min(*weight, *x[1:]) < 1:
            return "only the batch may be empty"
        if min(self.output_size(x[2:], weight[2:])) < 1:
            return f"the kernel {tuple(weight[2:])} is larger than the padded input"
        return None


def triple(value: int | Sequence[int]) -> Triple:
    """As torch reads a stride, padding or dilation."""
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    return values * 3 if len(values) == 1 else values
