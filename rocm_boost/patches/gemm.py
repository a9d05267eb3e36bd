"""Sends each linear layer to the best backend: torch, aiter, or our Triton GEMM."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rocm_boost import installed, log
from rocm_boost.calls.linear.spec import LinearSpec
from rocm_boost.dispatch.patch import Example, Implementation, Objection, Patch, Values
from rocm_boost.dispatch.site import Site
from rocm_boost.hardware import devices
from rocm_boost.ops.tiles import GemmTile, gemm_tiles
from rocm_boost.patches._common import STAGES, WARPS, block, no_triton, not_half, too_large
from rocm_boost.settings import Parameter
from rocm_boost.state import process
from rocm_boost.tuning import toolchain
from rocm_boost.tuning.trial_call import Runner
from rocm_boost.verdicts import Decline, State, Verdict, Why

if TYPE_CHECKING:
    from rocm_boost.calls.linear.call import LinearCall

_NAME = "gemm"
_GATE = frozenset({"gfx1250"})
_AITER_MAX_ELEMENTS = 2**31  # Its kernels fault from there on.


def _no_aiter(forbidden: str | None) -> str | None:
    return forbidden or (None if installed.has_aiter() else "aiter is not installed")


def _not_for_aiter(spec: LinearSpec) -> str | None:
    if max(spec.m * spec.k, spec.m * spec.n, spec.n * spec.k) >= _AITER_MAX_ELEMENTS:
        return "an operand is too large for aiter"
    if not (spec.device.is_gpu or spec.device.simulated_arch):
        return "aiter needs a GPU"
    return _no_aiter(spec.no_aiter)


def _guard(spec: LinearSpec) -> str | None:
    return spec.unsupported or not_half(spec.dtype)


def _candidates(spec: LinearSpec) -> list[Values]:
    tiles = gemm_tiles(devices.kernel_target(spec.device.index))
    ours: list[Values] = [{"backend": "triton", **tile._asdict()} for tile in tiles]
    asked_for_ours = process.settings.set_for(_NAME).get("backend") == "triton"
    aiter: Values = {"backend": "aiter"}
    # Listed even where it cannot run, so that a stored result that names it is still understood.
    return [*ours, aiter] if asked_for_ours or _not_for_aiter(spec) else [aiter, *ours]


def _tile(spec: LinearSpec, values: Values) -> GemmTile:
    """Values that chose aiter have no tile, though the user may turn them to our GEMM."""
    first = gemm_tiles(devices.kernel_target(spec.device.index))[0]
    chosen = {**first._asdict(), **process.settings.set_for(_NAME), **values}
    return GemmTile(*(int(chosen[name]) for name in GemmTile._fields))


def _fits(spec: LinearSpec, values: Values) -> Objection:
    if values["backend"] == "torch":
        return Decline(Why.NO_EFFECT, "gemm.backend is torch")
    if values["backend"] == "aiter":
        return _not_for_aiter(spec)
    tile = _tile(spec, values)
    if tile in gemm_tiles(devices.kernel_target(spec.device.index)):
        return no_triton(spec.device)
    # Without prefetching, the two operands take turns in shared memory.
    rows = (tile.block_m + tile.block_n) * (tile.stages - 1) or max(tile.block_m, tile.block_n)
    return no_triton(spec.device) or too_large(spec.device, rows * tile.block_k)


def _import_tgemm() -> Any:
    """aiter's GEMM. The import may compile for minutes, so one that fails is not tried again."""
    if "aiter" not in process.failed_imports:
        try:
            from aiter.tuned_gemm import tgemm
        except Exception as error:
            if devices.is_out_of_memory(error):
                raise
            # Not the error itself, whose frames hold the program's model.
            cause = process.failed_imports["aiter"] = log.summary(error)
            log.warn_once(("failed", _NAME), "gemm cannot import aiter (%s)", cause)
        else:
            return tgemm
    raise ImportError(process.failed_imports["aiter"])


def _prepare(spec: LinearSpec, values: Values) -> Runner:
    if values["backend"] == "aiter":
        tgemm = _import_tgemm()
        return lambda call: tgemm.mm(call.x, call.weight, call.bias)

    toolchain.require()
    from rocm_boost.ops.gemm import linear

    tile = _tile(spec, values)

    def run(call: LinearCall) -> Any:
        return linear(call.x, call.weight, call.bias, tile=tile)

    return run


def _predict(site: Site, arch: str, expected: Verdict) -> Verdict | None:
    no_aiter = _no_aiter(site.forbids("aiter"))
    if no_aiter and (no_kernel := toolchain.problem(arch)):
        return Verdict(State.OFF, f"{no_aiter}, and {no_kernel}")
    if arch not in _GATE or _NAME in process.settings.enabled:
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
        Implementation(
            LinearSpec,
            _guard,
            _candidates,
            _prepare,
            gate=_GATE,
            rule=_not_for_aiter,
            fits=_fits,
            predict=_predict,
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
