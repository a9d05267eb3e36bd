"""A Conv3d whose kernel equals its stride, as a linear layer.

As a convolution, Qwen3-VL's kills the process on gfx1100, gfx1150 and gfx1151 with ROCm 7.2.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rocm_boost.calls.conv.spec import Conv3dSpec
from rocm_boost.dispatch.patch import Example, Implementation, Patch, Values
from rocm_boost.hardware import architectures
from rocm_boost.patches._common import stock_if_out_of_memory
from rocm_boost.state import process
from rocm_boost.tuning.trial_call import Runner

if TYPE_CHECKING:
    from rocm_boost.calls.conv.call import Conv3dCall

_NAME = "patch-embedding"
_GATE = architectures.members("RDNA 3", "RDNA 3.5")
_MAX_FLOAT32_ROWS = 2**19
"""Larger products are wrong on gfx1201 with ROCm 7.2, and a trial's sample would not show it."""


def _is_repair(spec: Conv3dSpec) -> bool:
    return spec.device.arch in _GATE or _NAME in process.settings.enabled


def _guard(spec: Conv3dSpec) -> str | None:
    if cause := spec.unrepairable if _is_repair(spec) else spec.unsupported:
        return cause
    if not spec.is_patchwise:
        return "the kernel differs from the stride"
    is_rdna_4 = architectures.family(spec.device.arch) == "RDNA 4"
    if is_rdna_4 and spec.dtype == "float32" and spec.positions > _MAX_FLOAT32_ROWS:
        return "so large a float32 product can be wrong on RDNA 4"
    return None


def _prepare(spec: Conv3dSpec, values: Values) -> Runner:
    from rocm_boost.ops.patch_embedding import embed_patches

    channels_last = spec.channels_last

    def run(call: Conv3dCall) -> Any:
        return embed_patches(call.joined(), call.weight, call.bias, call.geometry, channels_last)

    return run if _is_repair(spec) or spec.oversized else stock_if_out_of_memory(run)


PATCH = Patch(
    _NAME,
    "Runs a Conv3d patch embedding as a linear layer",
    (Implementation(Conv3dSpec, _guard, lambda _: [{}], _prepare, gate=_GATE),),
    examples=(
        Example(
            "Qwen3-VL, 3,520 patches",
            "transformers:patch_embedding",
            {"patches": 3520, "width": 1152},
            small={"patches": 12, "width": 32},
        ),
    ),
    repairs_its_gate=True,
)
