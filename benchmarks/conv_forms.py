"""Layers that between them select each variant of the convolution kernel, and their launches."""

from __future__ import annotations

from typing import NamedTuple

import torch

from rocm_boost.ops import conv, conv_tiles
from rocm_boost.ops.conv_geometry import Geometry, Triple
from rocm_boost.ops.conv_tiles import ConvTile
from rocm_boost.ops.launch import Launch
from rocm_boost.ops.layout import empty_volume

_CAUSAL = Geometry(padding=(0, 1, 1), causal_padding=2)
_STRIDED = _CAUSAL._replace(stride=(2, 2, 2))
_IN_TIME = Geometry(causal_padding=2)


class Form(NamedTuple):
    geometry: Geometry = _CAUSAL
    kernel: Triple = (3, 3, 3)
    width: int = 416
    channels: int = 192
    channels_last: bool = False

    @property
    def is_folded(self) -> bool:
        return self.geometry.is_folded(self.kernel)


FORMS = {
    "aligned": Form(),
    "pre-padded": Form(Geometry(), width=418),
    "odd": Form(width=415),
    "channels-last": Form(channels_last=True),
    "channels-last-rgb": Form(channels=3, channels_last=True),
    "strided": Form(_STRIDED),
    "strided-channels-last": Form(_STRIDED, channels_last=True),
    "temporal": Form(_IN_TIME, (3, 1, 1)),
    "temporal-unaligned": Form(_IN_TIME, (3, 1, 1), width=418),
    "temporal-odd": Form(_IN_TIME, (3, 1, 1), width=415),
}
PRODUCTS = {
    "bf16": (torch.bfloat16, conv_tiles.HALF),
    "fp16": (torch.float16, conv_tiles.HALF),
    "split": (torch.float32, conv_tiles.SPLIT),
    "fp32": (torch.float32, conv_tiles.FULL),
}
SIZES = ("usual", "large", "wide")
"""Large: over 2 GiB, for which Triton compiles anew. Wide: even one tile spans as much."""


def shipped_tiles(family: str, product: str, form: Form) -> list[ConvTile]:
    """Every tile for the form, starting with the first candidate for a layer of many channels."""
    kind = PRODUCTS[product][1]
    rows = (conv_tiles.conv_tiles(family, kind, n, form.is_folded) for n in range(1024, 0, -1))
    return list(dict.fromkeys(tile for row in rows for tile in row))


def conv_launch(form: Form, product: str, size: str, tile: ConvTile) -> Launch:
    """No tensor has any memory."""
    (dtype, kind), out_channels, frames = PRODUCTS[product], 192, 4
    batch, height = {"usual": (1, 240), "large": (2**10, 240), "wide": (1, 2**20)}[size]
    weight = torch.empty(out_channels, form.channels, *form.kernel, dtype=dtype, device="meta")
    x = empty_volume(weight, (batch, form.channels, frames, height, form.width), form.channels_last)
    volume = form.geometry.output_size(x.shape[2:], form.kernel)
    out = empty_volume(x, (batch, out_channels, *volume), form.channels_last)
    packed = conv.pack(weight, tile, split=kind == conv_tiles.SPLIT)
    return conv.plan(
        x, packed, weight.new_empty(out_channels), out, form.kernel, form.geometry, tile
    )
