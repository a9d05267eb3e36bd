"""Running a choice inside someone's program: count it, and fall back if it fails."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rocm_boost import log
from rocm_boost.hardware import devices
from rocm_boost.patching.choices import Choice
from rocm_boost.tuning import toolchain
from rocm_boost.tuning.trial import Call, Runner

_MAX_WARM = 16384  # A server sees endless lengths.


def run_stock(call: Call) -> Any:
    return call.stock()


class Plan:
    """A choice, with the repair that it stands in for, if any."""

    __slots__ = ("_choice", "_on_failure", "_repair", "_runner", "_tallies")

    def __init__(
        self, choice: Choice, repair: Plan | None, on_failure: Callable[[Choice], None]
    ) -> None:
        self._choice, self._repair, self._on_failure = choice, repair, on_failure
        self._runner: Runner | None = None
        # A call that our kernel keeps off the faulty one counts as repaired too.
        self._tallies: list[Any] = [choice.member.tally, *(repair._tallies if repair else ())]

    def run(self, call: Call) -> Any:
        try:
            result = (self._runner or self._first_run)(call)
        except _NotNow:
            cause = None
        except Exception as error:
            if _is_the_programs(error):
                raise
            cause = log.summary(error)
            triton_cannot_start = toolchain.is_to_blame(error)
        else:
            for tally in self._tallies:
                tally.calls += 1
            return result
        # Outside the handler, so that an error of the host's is not chained to ours.
        result = self._repair.run(call) if self._repair else call.stock()
        if cause is not None:  # The fallback worked, so the fault was not in the input.
            if not triton_cannot_start:  # That has had its warning, and is not the patch's fault.
                self._choice.member.fail(cause)
            self._on_failure(self._choice)
        return result

    def _first_run(self, call: Call) -> Any:
        member, facts = self._choice.member, self._choice.facts
        warm, this = member.tally.warm, (facts.device, facts.shape, facts.example, self._choice.way)
        if member.patch.own_kernel and this not in warm and devices.is_capturing():
            member.decline("the first call of this shape came during graph capture")
            raise _NotNow
        runner = self._choice.prepare()
        result = runner(call)
        self._runner = runner
        if len(warm) >= _MAX_WARM:
            warm.clear()
        warm.add(this)
        for plan in (self, self._repair):
            if plan:
                way, seam = plan._choice.way, member.site.seam.name
                log.info_once(way.patch, "%s took effect at %s", way, seam)
        return result


def _is_the_programs(error: Exception) -> bool:
    # Gradient checkpointing ends a recomputation by raising from inside its last operation.
    return devices.is_out_of_memory(error) or type(error).__name__ == "_StopRecomputationError"


class _NotNow(Exception):
    pass
