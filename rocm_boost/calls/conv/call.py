"""One intercepted 3-D convolution."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocm_boost.calls import context, torch_kernels
from rocm_boost.calls.conv.spec import Conv3dSpec
from rocm_boost.calls.seeds import Seeds
from rocm_boost.calls.words import dtype_name
from rocm_boost.dispatch.call import Call
from rocm_boost.hardware import devices
from rocm_boost.ops.conv_geometry import Geometry
from rocm_boost.ops.precision import convolutions_allow_tf32
from rocm_boost.tuning.conditions import is_replayed

_C: Any = torch._C
_pad = torch.nn.functional.pad
_torchs_own = torch_kernels.below(torch.ops.aten.conv3d.default)
_BACKENDS = {"Miopen": "MIOpen", "Cudnn": "cuDNN", "SlowDilated3d": "im2col"}


class Border(NamedTuple):
    """Padding of rows and columns that the layer adds first, in one of `F.pad`'s modes."""

    width: int = 0
    mode: str = "constant"


NO_BORDER = Border()


@dataclass(slots=True)
class Conv3dCall(Call):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    geometry: Geometry
    restriction: str | None = None
    pads_first: bool = False
    """A causal layer makes a padded copy, and convolves that without padding."""
    cached: Tensor | None = None
    """Frames that go in front of `x`."""
    border: Border = NO_BORDER
    oversized: bool = False

    def joined(self) -> Tensor:
        """The input that `geometry` applies to."""
        x = self.x if self.cached is None else torch.cat([self.cached, self.x], 2)
        width, mode = self.border
        return _pad(x, (width, width, width, width, 0, 0), mode) if width else x

    def cast(self) -> Conv3dCall:
        """As autocast would, for a call that is taken before it has acted."""
        self.x, self.weight = map(context.as_autocast_would, (self.x, self.weight))
        if self.bias is not None:
            self.bias = context.as_autocast_would(self.bias)
        if self.cached is not None:
            self.cached = context.as_autocast_would(self.cached)
        return self

    def stock(self, conv3d: torch_kernels.Kernel = _torchs_own) -> Tensor:
        stride, padding, dilation, _ = geometry = self.geometry
        if not self.pads_first:
            return conv3d(self.x, self.weight, self.bias, stride, padding, dilation)
        back, rows, columns = padding
        padded = _pad(self.joined(), (columns, columns, rows, rows, geometry.front, back))
        return conv3d(padded, self.weight, self.bias, stride, (0, 0, 0), dilation)

    def signature(self) -> Hashable:
        return (
            *map(context.layout, (self.x, self.weight, self.bias, self.cached)),
            self.geometry,
            self.restriction,
            self.border,
            _C._get_cudnn_enabled(),
            self.x.dtype == torch.float32 and convolutions_allow_tf32(),
            is_replayed(),
        )

    def describe(self) -> Conv3dSpec:
        x, weight, cached = self.x, self.weight, self.cached
        device = devices.get(x.get_device())
        if cause := self._why_unrepairable():
            return Conv3dSpec(device, unrepairable=cause, unsupported=cause)
        backend, channels_last = self._backend(x)
        return Conv3dSpec(
            device,
            dtype_name(x.dtype),
            x.size(1),
            weight.size(0),
            tuple(weight.shape[2:]),
            self.geometry,
            x.size(0),
            frames=x.size(2),
            height=x.size(3),
            width=x.size(4),
            cached_frames=0 if cached is None else cached.size(2),
            border=self.border.width,
            backend=backend,
            is_input_channels_last=all(t.size(1) > 1 and t.stride(1) == 1 for t in self._frames()),
            # `torch.cat` keeps a layout only if all its inputs have it.
            channels_last=channels_last and (cached is None or self._backend(cached)[1]),
            allows_tf32=x.dtype == torch.float32 and convolutions_allow_tf32(),
            oversized=self.oversized,
            unsupported=self.restriction,
            observed=self.restriction == context.RECORDED,
        )

    def _why_unrepairable(self) -> str | None:
        """The stock call makes these calls, or raises its own error."""
        x, weight, bias, cached = self.x, self.weight, self.bias, self.cached
        tensors = [t for t in (x, weight, bias, cached) if t is not None]
        if any(t.dtype != x.dtype or t.device != x.device for t in tensors):
            return "mixed dtypes or devices"
        if not (x.is_floating_point() and x.itemsize > 1 and x.numel()):
            return "no data, or an integer or 8-bit dtype"
        if x.ndim != 5 or (bias is not None and bias.shape != weight.shape[:1]):
            return "an input or bias of the wrong shape"
        batch, channels, frames, height, width = x.shape
        if cached is not None:
            if (*cached.shape[:2], *cached.shape[3:]) != (batch, channels, height, width):
                return "cached frames of another shape than the input's"
            frames += cached.size(2)
        added = 2 * self.border.width
        shape = (batch, channels, frames, height + added, width + added)
        return self.geometry.why_invalid(shape, weight.shape) and "sizes that do not fit together"

    def _backend(self, x: Tensor) -> tuple[str, bool]:
        """The library that torch would choose, and whether its output has channels last."""
        stride, padding, dilation, _ = self.geometry
        if self.pads_first:  # torch checks the sizes, and these frames are not padded yet.
            padding = tuple(k * gap for k, gap in zip(self.weight.shape[2:], dilation, strict=True))
        backend = _C._select_conv_backend(
            x, self.weight, self.bias, stride, padding, dilation, False, (0, 0, 0), 1, None
        )
        order = _C._conv_determine_backend_memory_format(x, self.weight, backend)
        return _BACKENDS.get(backend.name, backend.name), order == torch.channels_last_3d

    def _frames(self) -> list[Tensor]:
        return [self.x] if self.cached is None else [self.x, self.cached]

    # What a trial needs.

    def inputs(self) -> tuple[Tensor, Tensor]:
        return self.x, self.weight

    def cropped(self, sizes: Mapping[str, int]) -> Conv3dCall:
        batch, height, cached = sizes["batch"], sizes["height"], self.cached
        return dataclasses.replace(
            self,
            x=self.x[:batch, :, : sizes["frames"], :height].clone(),
            cached=None if cached is None else cached[:batch, :, :, :height].clone(),
        )

    def seeded(self, sizes: Mapping[str, int]) -> Conv3dCall:
        """Sizes that are not given stay as they are."""
        batch, channels, frames, height, width = self.x.shape
        own = {"batch": batch, "frames": frames, "height": height}
        batch, frames, height = {**own, **sizes}.values()
        seeds, cached, geometry = Seeds(self.x.device, keeps_gaps=False), self.cached, self.geometry
        if cached is not None:
            # Later calls of the class have no padding in front, and so nothing for us to skip.
            earlier = cached.size(2) + geometry.causal_padding
            cached = seeds.like(cached, (batch, channels, earlier, height, width))
            geometry = geometry._replace(causal_padding=0)
        return dataclasses.replace(
            self,
            x=seeds.like(self.x, (batch, channels, frames, height, width)),
            weight=seeds.like(self.weight, std=self.weight[0].numel() ** -0.5),
            bias=None if self.bias is None else seeds.like(self.bias, std=0.1),
            geometry=geometry,
            cached=cached,
        )

    def slice_if_oversized(self, free_bytes: int) -> Conv3dCall | None:
        if not self.oversized:
            return None
        return self.cropped(self.describe().sample(free_bytes).seeded_sizes)
