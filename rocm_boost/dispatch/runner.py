"""Runs a candidate inside someone's program: counts the call, and falls back if it fails."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rocm_boost import log
from rocm_boost.dispatch.call import Call, Spec
from rocm_boost.dispatch.gain import Gain
from rocm_boost.dispatch.patch_at_site import PatchAtSite
from rocm_boost.hardware import devices
from rocm_boost.state import Tally, process
from rocm_boost.tuning import signals, toolchain
from rocm_boost.tuning.results import Candidate
from rocm_boost.tuning.trial_call import Runner
from rocm_boost.verdicts import Why

_MAX_WARM = 16384  # A server sees endless lengths.


class CandidateRunner:
    __slots__ = (
        "_candidate",
        "_on_failure",
        "_patch",
        "_repair",
        "_runner",
        "_seconds_saved",
        "_spec",
        "_speedup",
        "_tallies",
    )

    def __init__(
        self,
        patch: PatchAtSite,
        candidate: Candidate,
        spec: Spec,
        repair: CandidateRunner | None,
        on_failure: Callable[[Candidate], None],
        gain: Gain,
    ) -> None:
        """`repair` is the one that this candidate stands in for, and falls back to."""
        self._patch, self._candidate, self._spec = patch, candidate, spec
        self._repair, self._on_failure = repair, on_failure
        self._runner: Runner | None = None
        self._speedup, self._seconds_saved = gain
        # A call that our kernel keeps off the faulty one counts as repaired too.
        self._tallies: list[Tally] = [patch.tally, *(repair._tallies if repair else ())]

    def run(self, call: Call) -> Any:
        try:
            result = (self._runner or self._first_run)(call)
        except _NotNow:
            cause = None
        except Exception as error:
            if _is_the_programs(error):
                raise
            cause = signals.our_failure(error)
            triton_cannot_start = toolchain.is_to_blame(error)
        else:
            for tally in self._tallies:
                tally.calls += 1
                tally.graph_calls += self._spec.replayed
            if self._seconds_saved is not None:
                tally = self._tallies[0]
                tally.estimated_calls += 1
                tally.saved_seconds += self._seconds_saved
            if not process.has_unrecorded_activity:  # Spares most calls a function call.
                process.note_activity()
            return result
        # Outside the handler, so that an error of the host's is not chained to ours.
        result = self._repair.run(call) if self._repair else call.stock()
        if cause is not None:  # The fallback worked, so the fault was not in the input.
            if not triton_cannot_start:  # That has had its warning, and is not the patch's fault.
                self._patch.fail(cause)
            self._on_failure(self._candidate)
        return result

    def _first_run(self, call: Call) -> Any:
        patch, spec = self._patch, self._spec
        warm, this = patch.tally.warm, (spec.device, spec.shape, spec.example, self._candidate)
        if patch.patch.own_kernel and this not in warm and devices.is_capturing():
            patch.decline(Why.NOT_NOW, "the first call of this shape came during graph capture")
            raise _NotNow
        runner = patch.prepare(spec, self._candidate)
        result = runner(call)
        self._runner = runner
        if len(warm) >= _MAX_WARM:
            warm.clear()
        warm.add(this)
        patch.tally.best_speedup = max(patch.tally.best_speedup, self._speedup or 0)
        for each in filter(None, (self, self._repair)):
            candidate = each._candidate
            log.info_once(candidate.patch, "%s took effect at %s", candidate, patch.site.name)
        return result


def _is_the_programs(error: Exception) -> bool:
    # Gradient checkpointing ends a recomputation by raising from inside its last operation.
    return devices.is_out_of_memory(error) or type(error).__name__ == "_StopRecomputationError"


class _NotNow(Exception):
    pass
