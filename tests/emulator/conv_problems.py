"""The convolution's problems: small layers in each of the forms that select a compiled variant."""

from unittest import mock

import torch
from torch.nn import functional

from benchmarks.conv_forms import FORMS, PRODUCTS, Form, shipped_tiles
from rocm_boost.ops import conv, conv_tiles
from rocm_boost.ops.layout import empty_volume
from tests.emulator.problem import Problem, random_tensors, round_up

_FORMS = FORMS | {
    "dilated": Form(Form().geometry._replace(padding=(1, 2, 2), dilation=(2, 2, 2)), width=416)
}
_ERRORS = {conv_tiles.HALF: 0.01, conv_tiles.SPLIT: 2**10, conv_tiles.FULL: 32}
"""In epsilons of a sum's typical size. A split that lost a product would be 30 times over."""


def every_tile(product, form, family):
    return [{"tile": tile} for tile in shipped_tiles(family, product, _FORMS[form])]


def first_tile(product, form, family):
    return every_tile(product, form, family)[:1]


def layer(product, form, size, tile):
    """Channels and positions end inside a tile. Taps over padding in front must be skipped."""
    form, (dtype, kind) = _FORMS[form], PRODUCTS[product]
    geometry, kernel = form.geometry, form.kernel
    channels = 16 if size == "wide" else min(form.channels, tile.block_k + 8)
    width = 16 + form.width % 8  # As well aligned as the form's own.
    rows = tile.block_m // geometry.output_size((3, 3, width), kernel)[2] + 1
    height = rows * geometry.stride[1] + (0 if geometry.padding[1] else kernel[1] - 1)
    frames = 3 if geometry.stride[0] > 1 or not geometry.front else 2
    outputs = tile.block_n + 3
    x, weight, bias = random_tensors(
        dtype, (1, channels, frames, height, width), (outputs, channels, *kernel), (outputs,)
    )

    answer = _exact(x, weight, geometry) + bias.double().view(-1, 1, 1, 1)
    typical = _exact(x.double() ** 2, weight.double() ** 2, geometry).sqrt()
    x = empty_volume(x, x.shape, form.channels_last).copy_(x)
    out = empty_volume(x, answer.shape, form.channels_last).fill_(torch.nan)
    if size != "usual":
        x, out = _in_large_memory(x, is_wide=size == "wide"), _in_large_memory(out)

    def call():
        with (
            mock.patch.object(conv, "convolutions_allow_tf32", return_value=product == "split"),
            mock.patch.object(conv, "empty_volume", return_value=out),
        ):
            return conv.convolve(x, weight, bias, geometry, form.channels_last, tile)

    launch = conv.plan(x, weight, bias, out, kernel, geometry, tile)
    assert launch.args[launch.kernel.arg_names.index("WIDE")] == (size == "wide")
    out_frames = answer.size(2)
    taps = sum(len(geometry.real_taps(frame, frames, kernel[0])) for frame in range(out_frames))
    depth = taps * kernel[1] * kernel[2] * round_up(channels, tile.block_k)
    work = launch.programs // out_frames * tile.block_m * tile.block_n * depth
    products = {conv_tiles.HALF: 1, conv_tiles.SPLIT: 3, conv_tiles.FULL: 0}[kind]
    magnitude = answer.abs() / 2 + typical * _ERRORS[kind]
    yield Problem("a layer", call, answer, magnitude, work * products)


def _exact(x, weight, geometry):
    padded = functional.pad(x.double(), (0, 0, 0, 0, geometry.causal_padding, 0))
    return functional.conv3d(padded, weight.double(), None, *geometry[:3])


def _in_large_memory(tensor, *, is_wide=False):
    """A copy in over 2 GiB, of which the system backs only what is touched.

    If wide, its channels span 4 GiB within 16 of them, where a 32-bit offset would wrap.
    """
    strides = list(tensor.stride())
    if is_wide:
        strides[1] = 2**32 // 15 // tensor.itemsize // 16 * 16 + 16
    reach = sum((n - 1) * stride for n, stride in zip(tensor.shape, strides, strict=True))
    memory = tensor.new_empty(max(reach + 1, 2**31 // tensor.itemsize + 1))
    return memory.as_strided(tensor.shape, strides).copy_(tensor)
