"""Parameters and checks that several patches share."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rocm_boost.calls.sdpa.spec import SdpaSpec
from rocm_boost.dispatch.patch import Implementation, Limit, Values
from rocm_boost.dispatch.site import Site, no_objection
from rocm_boost.hardware import architectures, devices
from rocm_boost.hardware.devices import Device
from rocm_boost.settings import Parameter, flag
from rocm_boost.tuning import toolchain
from rocm_boost.tuning.trial_call import Runner, TrialCall
from rocm_boost.verdicts import Decline, State, Verdict, Why

if TYPE_CHECKING:
    from rocm_boost.calls.sdpa.call import SdpaCall

_Check = Callable[[SdpaSpec], str | None]

RDNA = frozenset(filter(architectures.is_rdna, architectures.FAMILIES))
HALF = ("bfloat16", "float16")
ROWS = Parameter("rows", "queries taken at a time", low=1)
WARPS = Parameter("warps", "Triton's num_warps", 1, 16, power_of_two=True, tile=True)
STAGES = Parameter("stages", "Triton's num_stages", 1, 8, tile=True)
WAVES_PER_EU = Parameter("waves_per_eu", "AMD's occupancy hint; 0 leaves it out", 0, 16, tile=True)

HOSTS_OWN_TILE = Decline(Why.NO_EFFECT, "the host already launches that tile")


def block(name: str, meaning: str, high: int = 256) -> Parameter:
    return Parameter(name, meaning, 16, high, power_of_two=True, tile=True)


def at_least(name: str, meaning: str, default: int, size: Callable[[Any], int]) -> Limit:
    return Limit(name, meaning, default=default, holds=lambda spec, bound: size(spec) >= bound)


def at_most(name: str, meaning: str, default: int, size: Callable[[Any], int]) -> Limit:
    return Limit(name, meaning, default=default, holds=lambda spec, bound: size(spec) <= bound)


def exactly(name: str, meaning: str, default: int) -> Limit:
    """A limit on the spec's field of the same name."""
    return Limit(name, meaning, default=default, holds=lambda spec, n: getattr(spec, name) == n)


def not_half(dtype: str) -> str | None:
    return None if dtype in HALF else f"{dtype} is not a 16-bit type"


def no_triton(device: Device) -> str | None:
    """Why our own kernels cannot run on this device, if they cannot."""
    if cause := toolchain.problem(device.arch):
        return cause
    return None if device.is_gpu or flag("TRITON_INTERPRET") else "Triton needs a GPU"


def off_without_triton(site: Site, arch: str, expected: Verdict) -> Verdict | None:
    """What `status` predicts for a patch with kernels of its own."""
    cause = toolchain.problem(arch)
    return Verdict(State.OFF, cause) if cause else None


def too_large(device: Device, *operands: int) -> str | None:
    """Whether a tile overflows shared memory, given the 16-bit operands it holds at once.

    The compiler has the last word: a tile that passes here and still does not fit fails to launch.
    """
    needed, limit = 2 * sum(operands), architectures.shared_memory(device.arch)
    if needed <= limit:
        return None
    return f"the tile needs about {needed // 1024} KiB of shared memory, of {limit // 1024}"


def padded(head_dim: int) -> int:
    return 1 << (head_dim - 1).bit_length()


def stock_if_out_of_memory(runner: Runner) -> Runner:
    """For a speed-up that makes copies: the stock call may fit without them.

    Not for a call that a repair covers, whose stock call must never run.
    """

    def run(call: TrialCall) -> Any:
        try:
            return runner(call)
        except RuntimeError as error:
            if not devices.is_out_of_memory(error):
                raise
        return call.stock()  # Outside the handler, whose traceback holds the copies.

    return run


def unfused_repair(
    gate: frozenset[str], *, guard: _Check = no_objection, rule: _Check = no_objection
) -> Implementation[SdpaSpec]:
    """Attention written out as two matrix products, in SDPA's place."""
    return Implementation(
        SdpaSpec, guard, lambda _: [{"rows": 512}], _unfused, gate=gate, rule=rule
    )


def _unfused(spec: SdpaSpec, values: Values) -> Runner:
    rows = int(values["rows"])

    def run(call: SdpaCall) -> Any:
        return call.unfused(rows, oversized=spec.oversized)

    return run
