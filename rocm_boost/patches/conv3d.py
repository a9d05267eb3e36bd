"""3-D convolutions without im2col: our implicit GEMM, or one conv2d for each temporal tap."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rocm_boost.calls.conv.spec import Conv3dSpec
from rocm_boost.dispatch.patch import Example, Implementation, Objection, Patch, Values
from rocm_boost.hardware import devices
from rocm_boost.ops import conv_tiles
from rocm_boost.ops.conv_geometry import MAX_AREA
from rocm_boost.ops.conv_tiles import ConvTile
from rocm_boost.patches._common import HALF, STAGES, WARPS, block, no_triton, stock_if_out_of_memory
from rocm_boost.settings import Parameter
from rocm_boost.state import process
from rocm_boost.tuning import toolchain
from rocm_boost.tuning.trial_call import Runner
from rocm_boost.verdicts import Decline, Why

if TYPE_CHECKING:
    from rocm_boost.calls.conv.call import Conv3dCall

_NAME = "conv3d"


def _guard(spec: Conv3dSpec) -> Objection:
    if spec.unsupported:
        return spec.unsupported
    if spec.dtype not in (*HALF, "float32"):
        return f"{spec.dtype} is not a 16-bit or 32-bit type"
    if spec.is_patchwise and _NAME not in process.settings.enabled:
        return Decline(Why.NOT_CHOSEN, "such a layer is left to patch-embedding")
    return None


def _not_for_kernel(spec: Conv3dSpec) -> str | None:
    _, rows, columns = map(max, spec.input_size, spec.output_size)
    return "a frame is too large" if rows * columns > MAX_AREA else no_triton(spec.device)


def _tiles(spec: Conv3dSpec) -> tuple[ConvTile, ...]:
    return conv_tiles.conv_tiles(
        devices.kernel_target(spec.device.index),
        conv_tiles.product(spec.dtype, spec.allows_tf32),
        spec.out_channels,
        spec.geometry.is_folded(spec.kernel),
    )


def _candidates(spec: Conv3dSpec) -> list[Values]:
    best, *others = ({"method": "triton", **tile._asdict()} for tile in _tiles(spec))
    by_taps: Values = {"method": "conv2d"}
    asked = process.settings.set_for(_NAME).get("method")
    # Both are always listed, so that a stored result that names either is still understood.
    if asked == "conv2d" or (asked is None and _not_for_kernel(spec)):
        return [by_taps, best, *others]
    return [best, by_taps, *others]


def _fits(spec: Conv3dSpec, values: Values) -> Objection:
    if values["method"] == "triton":
        return _not_for_kernel(spec)
    # `conv3d.method=conv2d` would turn each of our kernel's tiles into one more conv2d candidate.
    return Decline(Why.NO_EFFECT, "conv2d has no tile") if "block_m" in values else None


def _prepare(spec: Conv3dSpec, values: Values) -> Runner:
    channels_last = spec.channels_last
    if values["method"] == "conv2d":
        from rocm_boost.ops.conv_by_taps import conv3d_by_taps

        def by_taps(call: Conv3dCall) -> Any:
            return conv3d_by_taps(
                call.joined(), call.weight, call.bias, call.geometry, channels_last
            )

        # The stock call has run out of memory already, or may crash: see `patch-embedding`.
        is_stock_unusable = spec.oversized or spec.is_patchwise
        return by_taps if is_stock_unusable else stock_if_out_of_memory(by_taps)

    toolchain.require()
    from rocm_boost.ops.conv import convolve

    chosen = {**_tiles(spec)[0]._asdict(), **process.settings.set_for(_NAME), **values}
    tile = ConvTile(*(int(chosen[name]) for name in ConvTile._fields))

    def run(call: Conv3dCall) -> Any:
        return convolve(call.joined(), call.weight, call.bias, call.geometry, channels_last, tile)

    return run


_WAN = {"channels": 192, "frames": 4, "height": 240, "width": 416}
_SMALL = {"channels": 16, "frames": 2, "height": 5, "width": 8}

PATCH = Patch(
    _NAME,
    "Runs 3-D convolutions without im2col",
    (Implementation(Conv3dSpec, _guard, _candidates, _prepare, fits=_fits),),
    parameters=(
        Parameter("method", "our kernel, or one conv2d for each tap", choices=("triton", "conv2d")),
        block("block_m", "output positions in a tile", 512),
        block("block_n", "output channels in a tile"),
        block("block_k", "input channels in a step"),
        WARPS,
        STAGES,
    ),
    examples=(
        Example("Wan VAE layer", "diffusers_vae:causal_conv", _WAN, _SMALL),
        Example("Wan VAE layer, float32", "diffusers_vae:causal_conv", _WAN, _SMALL, "float32"),
        Example("A plain Conv3d", "torch:conv3d", _WAN, _SMALL),
    ),
    own_kernel=True,
    linear_memory=True,
)
