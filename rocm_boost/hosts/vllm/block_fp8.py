"""vLLM's dense GEMM for block FP8: how to read its launches, and seed one."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rocm_boost.calls.launch.block_fp8 import BlockFp8Spec
from rocm_boost.calls.launch.call import KernelArguments, Launch
from rocm_boost.calls.launch.intercept import intercept
from rocm_boost.calls.reasons import BATCH_INVARIANT, first_of
from rocm_boost.calls.words import dtype_name
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.dispatch.site import Site
from rocm_boost.hardware import devices
from rocm_boost.hosts.vllm import config_files
from rocm_boost.patching.swaps import Swaps, find

if TYPE_CHECKING:
    from rocm_boost.calls.seeds import Seeds

_STRIDES = {
    "A": ("stride_am", "stride_ak"),
    "C": ("stride_cm", "stride_cn"),
    "As": ("stride_As_m", "stride_As_k"),
}
_LAYER = ("N", "K", "group_n", "group_k")


def _install(module: ModuleType, swaps: Swaps, dispatcher: Dispatcher) -> None:
    find(module, "get_w8a8_block_fp8_configs")
    arguments = KernelArguments(
        inputs=("As",),  # torch cannot take the maximum of FP8.
        output="C",
        shaped=("A", "C", "Bs"),
        constants=("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M"),
        needs=("M", *_LAYER),
        describe=functools.partial(_describe, module, dispatcher),
        seeded=functools.partial(_seeded, module),
        strides=_STRIDES,
    )
    intercept(module, "_w8a8_triton_block_scaled_mm", arguments, swaps, dispatcher)


def _describe(module: ModuleType, dispatcher: Dispatcher, launch: Launch) -> BlockFp8Spec:
    m, n, k = launch.pick(("M", "N", "K"))
    is_invariant = dispatcher.is_batch_invariant()
    from_table = not is_invariant and bool(module.get_w8a8_block_fp8_configs(*launch.pick(_LAYER)))
    is_users = from_table and config_files.has_users_file(module, f"N={n},K={k}")
    return BlockFp8Spec(
        devices.get(launch["C"].get_device()),
        dtype_name(launch["C"].dtype),
        m,
        n,
        k,
        group_size=launch["group_k"],
        from_table=from_table,
        unsupported=first_of(
            not dtype_name(launch["A"].dtype).startswith("float8") and "an input that is not FP8",
            not callable(launch.grid) and "a grid that does not follow the tile",
            is_users and config_files.USERS_FILE,
            is_invariant and BATCH_INVARIANT,
        ),
    )


def _seeded(module: ModuleType, launch: Launch, sizes: Mapping[str, int], seeds: Seeds) -> Launch:
    """It reads the program's own weights."""
    m, (n, k) = sizes["m"], launch.pick(("N", "K"))
    scales = launch["As"].flatten(0, -2)
    values = {
        **{name: seeds.with_rows(launch[name].flatten(0, -2), m) for name in "AC"},
        "As": seeds.scales(scales, (m, scales.size(1))),
        "M": m,
        "A_LARGE": m * k > 2**31,
        "C_LARGE": m * n > 2**31,
    }

    def grid(arguments: Mapping[str, Any]) -> tuple[int]:
        return (-(-m // arguments["BLOCK_SIZE_M"]) * -(-n // arguments["BLOCK_SIZE_N"]),)

    seeded = launch.replacing(values, grid)
    if table := module.get_w8a8_block_fp8_configs(*launch.pick(_LAYER)):
        seeded.kwargs.update(table[min(table, key=lambda rows: abs(rows - m))])
    return seeded


def _bypassed(arch: str) -> str | None:
    is_in_torch = arch == "gfx1250" and "if _on_gfx1250:" in SITE.source()
    return "vLLM runs this GEMM in torch on gfx1250" if is_in_torch else None


SITE: Site = Site(
    "vllm.block-fp8",
    BlockFp8Spec,
    ("vllm.model_executor.layers.quantization.utils.fp8_utils",),
    r"\b_w8a8_triton_block_scaled_mm\[",
    _install,
    bypassed=_bypassed,
)
