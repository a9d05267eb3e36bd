"""Sends each of SGLang's linear layers to the best backend: torch, aiter, or our Triton GEMM."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING, Any

from rocm_boost import installed, log, settings
from rocm_boost.hardware import devices
from rocm_boost.ops.tiles import GemmTile, gemm_tiles
from rocm_boost.patches._common import STAGES, WARPS, block, no_triton, not_half, too_large
from rocm_boost.patching.records import Example, Moot, Patch, Site, State, Values, Verdict
from rocm_boost.routes import seams
from rocm_boost.routes.facts import Matmul
from rocm_boost.settings import Parameter
from rocm_boost.tuning import toolchain
from rocm_boost.tuning.trial import Runner

if TYPE_CHECKING:
    from rocm_boost.routes.linear import LinearCall

_NAME = "gemm"
_GATE = frozenset({"gfx1250"})
_AITER_MAX_ELEMENTS = 2**31  # Its kernels fault from there on.


def _no_aiter() -> str | None:
    if settings.flag("SGLANG_USE_AITER") is False:
        return "SGLANG_USE_AITER is off"
    return None if installed.has_aiter() else "aiter is not installed"


def _not_for_aiter(call: Matmul) -> str | None:
    if max(call.m * call.k, call.m * call.n, call.n * call.k) >= _AITER_MAX_ELEMENTS:
        return "an operand is too large for aiter"
    if not (call.device.is_gpu or call.device.simulated_arch):
        return "aiter needs a GPU"
    return _no_aiter()


def _guard(call: Matmul) -> str | None:
    return call.unusual or not_half(call.dtype)


def _candidates(call: Matmul) -> list[Values]:
    tiles = gemm_tiles(devices.kernel_target(call.device.index))
    ours: list[Values] = [{"backend": "triton", **tile._asdict()} for tile in tiles]
    asked_for_ours = settings.current.set_for(_NAME).get("backend") == "triton"
    aiter: Values = {"backend": "aiter"}
    # Listed even where it cannot run, so that a stored result that names it is still understood.
    return [*ours, aiter] if asked_for_ours or _not_for_aiter(call) else [aiter, *ours]


def _tile(call: Matmul, values: Values) -> GemmTile:
    """Values that chose aiter have no tile, though the user may turn them to our GEMM."""
    first = gemm_tiles(devices.kernel_target(call.device.index))[0]
    chosen = {**first._asdict(), **settings.current.set_for(_NAME), **values}
    return GemmTile(*(int(chosen[name]) for name in GemmTile._fields))


def _fits(call: Matmul, values: Values) -> str | None:
    if values["backend"] == "torch":
        return Moot("gemm.backend is torch")
    if values["backend"] == "aiter":
        return _not_for_aiter(call)
    tile = _tile(call, values)
    if tile in gemm_tiles(devices.kernel_target(call.device.index)):
        return no_triton(call.device)
    # Without prefetching, the two operands take turns in shared memory.
    rows = (tile.block_m + tile.block_n) * (tile.stages - 1) or max(tile.block_m, tile.block_n)
    return no_triton(call.device) or too_large(call.device, rows * tile.block_k)


@functools.cache
def _import_tgemm() -> Any:
    """aiter's GEMM, or why there is none: the import is too slow to repeat when it fails."""
    try:
        from aiter.tuned_gemm import tgemm
    except Exception as error:
        if devices.is_out_of_memory(error):
            raise
        # Said here, under the topic of any failure of this patch, since a trial would not say it.
        log.warn_once(("failed", _NAME), "gemm cannot import aiter (%s)", log.summary(error))
        return log.summary(error)  # Not the error, whose frames hold the program's model.
    return tgemm


def _prepare(facts: Matmul, values: Values) -> Runner:
    if values["backend"] == "aiter":
        tgemm = _import_tgemm()  # Not before the first call that it takes: it may compile.
        if isinstance(tgemm, str):
            raise ImportError(tgemm)
        return lambda call: tgemm.mm(call.x, call.weight, call.bias)

    toolchain.require()
    from rocm_boost.ops.gemm import linear

    tile = _tile(facts, values)

    def run(call: LinearCall) -> Any:
        return linear(call.x, call.weight, call.bias, tile=tile)

    return run


def _predict(source: str, arch: str, expected: Verdict) -> Verdict | None:
    if os.environ.get(seams.SGLANG_TGEMM_VARIABLE):
        return Verdict(State.OFF, f"{seams.SGLANG_TGEMM_VARIABLE} is set, and that wins")
    no_aiter = _no_aiter()
    if no_aiter and (no_kernel := toolchain.problem(arch)):
        return Verdict(State.OFF, f"{no_aiter}, and {no_kernel}")
    if arch not in _GATE or _NAME in settings.current.enabled:
        return None
    if no_aiter:
        return Verdict(State.TRIAL, no_aiter)
    if not installed.aiter_has_rows(arch):
        return Verdict(State.ON, f"{expected.reason}, but aiter has no tuned rows for it")
    return None


PATCH = Patch(
    _NAME,
    "Picks the backend of each linear layer",
    (
        Site(
            seams.SGLANG_LINEAR,
            _guard,
            _candidates,
            _prepare,
            _GATE,
            _not_for_aiter,
            _fits,
            _predict,
        ),
    ),
    parameters=(
        Parameter("backend", "the backend to use", choices=("aiter", "triton", "torch")),
        block("block_m", "rows in a tile of our GEMM", 512),
        block("block_n", "columns in a tile of our GEMM", 512),
        block("block_k", "depth of a step of our GEMM"),
        Parameter("group_m", "row tiles that share a column tile in the cache", 1, 64, tile=True),
        WARPS,
        STAGES,
    ),
    examples=tuple(
        Example(
            f"Wan 2.2, 32400 x {n} x {k}",
            "sglang:linear",
            {"m": 32400, "n": n, "k": k},
            small={"m": 70, "n": n // 64, "k": k // 64},
        )
        for n, k in ((5120, 5120), (13824, 5120), (5120, 13824))
    ),
    own_kernel=True,
)
