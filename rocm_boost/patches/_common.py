"""Parameters and checks that several patches share."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rocm_boost.hardware import architectures
from rocm_boost.hardware.devices import Device
from rocm_boost.patching.records import Limit, Site, State, Values, Verdict, no_objection
from rocm_boost.routes import seams
from rocm_boost.routes.facts import HALF, Attention
from rocm_boost.settings import Parameter, flag
from rocm_boost.tuning import toolchain
from rocm_boost.tuning.trial import Runner

if TYPE_CHECKING:
    from rocm_boost.routes.attention_call import AttentionCall

_Check = Callable[[Attention], str | None]

ROWS = Parameter("rows", "queries taken at a time", low=1)
WARPS = Parameter("warps", "Triton's num_warps", 1, 16, power_of_two=True, tile=True)
STAGES = Parameter("stages", "Triton's num_stages", 1, 8, tile=True)
WAVES_PER_EU = Parameter("waves_per_eu", "AMD's occupancy hint; 0 leaves it out", 0, 16, tile=True)


def block(name: str, meaning: str, high: int = 256) -> Parameter:
    return Parameter(name, meaning, 16, high, power_of_two=True, tile=True)


def at_least(name: str, meaning: str, default: int, fact: Callable[[Any], int]) -> Limit:
    return Limit(name, meaning, default=default, holds=lambda facts, bound: fact(facts) >= bound)


def at_most(name: str, meaning: str, default: int, fact: Callable[[Any], int]) -> Limit:
    return Limit(name, meaning, default=default, holds=lambda facts, bound: fact(facts) <= bound)


def exactly(name: str, meaning: str, default: int) -> Limit:
    """A limit on the fact of the same name."""
    return Limit(name, meaning, default=default, holds=lambda facts, n: getattr(facts, name) == n)


def not_half(dtype: str) -> str | None:
    return None if dtype in HALF else f"{dtype} is not a 16-bit type"


def no_triton(device: Device) -> str | None:
    """Why our own kernels cannot run on this device, if they cannot."""
    if cause := toolchain.problem(device.arch):
        return cause
    return None if device.is_gpu or flag("TRITON_INTERPRET") else "Triton needs a GPU"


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


def upstream_if(
    pattern: str, archs: frozenset[str], reason: str
) -> Callable[[str, str, Verdict], Verdict | None]:
    """Predicts `upstream` from the host's source. A real launch has the last word."""

    def predict(source: str, arch: str, expected: Verdict) -> Verdict | None:
        has_it = arch in archs and re.search(pattern, source)
        return Verdict(State.UPSTREAM, str(reason)) if has_it else None

    return predict


def repair_sites(
    gate: frozenset[str], *, guard: _Check = no_objection, rule: _Check = no_objection
) -> tuple[Site[Attention], ...]:
    """The written-out form in SDPA's place. A fault is the card's, so every host has it."""
    return tuple(
        Site(seam, guard, lambda _: [{"rows": 512}], _unfused, gate, rule)
        for seam in seams.NATIVE_ATTENTION
    )


def _unfused(facts: Attention, values: Values) -> Runner:
    rows = int(values["rows"])

    def run(call: AttentionCall) -> Any:
        return call.unfused(rows, oversized=facts.oversized)

    return run
