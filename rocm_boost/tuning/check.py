"""Runs candidates once, to see whether they are right, and keeps the record of a trial."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from rocm_boost import log
from rocm_boost.hardware import devices
from rocm_boost.tuning import results, signals, timer, toolchain
from rocm_boost.tuning.conditions import Postponed
from rocm_boost.tuning.contest import Contest
from rocm_boost.tuning.crashes import Witness
from rocm_boost.tuning.results import STOCK, Candidate, Result, Timing
from rocm_boost.tuning.trial_call import Runner, TrialCall, TrialSpec

if TYPE_CHECKING:
    from torch import Tensor


class Case(NamedTuple):
    """A call with its right answer."""

    spec: TrialSpec
    call: TrialCall
    reference: Tensor


class Checker:
    def __init__(self, contest: Contest, record: Result, witness: Witness) -> None:
        self._contest, self.witness = contest, witness
        self.record = record
        self.checking_seconds = 0.0
        """Most of it goes on compiling kernels."""

    def live_case(self, call: TrialCall, spec: TrialSpec | None = None) -> Case | None:
        """None for a warm-up's zeros or garbage, on which a wrong kernel looks right."""
        from rocm_boost.ops import compare

        if not all(compare.is_informative(tensor) for tensor in call.inputs()):
            return None
        return self._case(spec or self._contest.spec, call)

    def seeded_case(self, spec: TrialSpec, call: TrialCall) -> Case:
        if case := self._case(spec, call):
            return case
        raise Postponed("the stock output is all zeros or not finite")

    def runner(self, candidate: Candidate, case: Case) -> Runner:
        """As the program would run it, with any copy that its output needs."""
        runner = self._contest.prepare(case.spec, candidate)
        is_hosts_own = candidate == STOCK and not self._contest.repaired
        return runner if is_hosts_own else case.call.like_stock(runner)

    def passes(self, candidate: Candidate, cases: Sequence[Case]) -> bool:
        from rocm_boost.ops import compare

        self.witness.note(candidate, is_first_run=True)
        start = timer.clock()
        try:
            is_right = all(
                compare.agrees(
                    self._output(self.runner(candidate, case), case.call), case.reference
                )
                for case in cases
            )
        except Exception as error:
            self.blame(candidate, error)
            self._synchronize()  # If it has ruined the GPU's context, the others are not to blame.
            return False
        finally:
            self.witness.note(STOCK)
            self.checking_seconds += timer.clock() - start
        if not is_right:
            self._drop(candidate, results.WRONG, "its output differs", is_routine=True)
        elif candidate in self.record.dropped:  # `tune` has given a failed one another try.
            self.skip(candidate)
        return is_right

    def blame(self, candidate: Candidate, error: Exception) -> None:
        """Drop the candidate if the error is its fault. If the trial cannot go on, raise."""
        if _ends_the_trial(error):
            raise error
        if self.witness.was_signalled:
            raise Postponed("the process was sent a signal") from None
        if toolchain.is_to_blame(error):
            self.skip(candidate)
        else:
            # A tile that is too large for a card is routine. The user may be able to mend others.
            is_routine = type(error).__name__ == "OutOfResources"
            self._drop(candidate, results.FAILED, log.summary(error), is_routine=is_routine)

    def skip(self, candidate: Candidate) -> None:
        ms = self.record.ms(candidate)
        self.record = self.record.noting(
            Timing(candidate, results.TIMED if ms else results.SKIPPED, ms)
        )

    def _case(self, spec: TrialSpec, call: TrialCall) -> Case | None:
        from rocm_boost.ops import compare

        try:
            reference = self._output(self._contest.prepare(spec, STOCK), call)
        except Exception as error:
            if _ends_the_trial(error):
                raise
            # If the input is at fault, the real call will raise the host's own error.
            raise Postponed(f"the stock call raised {log.summary(error)}") from None
        if (exact := call.exact()) is not None:
            # At bfloat16's wider tolerance, since the stock call may add up in 16 bits.
            if not compare.agrees(reference.bfloat16(), exact.bfloat16()):
                raise Postponed("the stock output differs from the float64 one")
            reference = exact.to(reference.dtype)
        return Case(spec, call, reference) if compare.is_informative(reference) else None

    def _drop(self, candidate: Candidate, outcome: str, cause: str, *, is_routine: bool) -> None:
        self.record = self.record.noting(Timing(candidate, outcome))
        message = ("the trial dropped %s at %s (%s)", candidate, self.record.key.site, cause)
        if not is_routine:
            advice = "; `rocm-boost tune` tries it again"
            log.warn_once(("failed", candidate.patch), message[0] + advice, *message[1:])
        elif candidate == self._contest.incumbent:  # The user was counting on the shipped rule.
            log.warn_once(("failed", candidate.patch), *message)
        else:
            log.info(*message)

    def _output(self, runner: Runner, call: TrialCall) -> Tensor:
        scratch = call.on_scratch_output()
        output: Tensor = scratch.output(runner(scratch))
        self._synchronize()  # A fault must surface while its candidate is on record.
        return output

    def _synchronize(self) -> None:
        devices.synchronize(self._contest.spec.device.index)


def _ends_the_trial(error: Exception) -> bool:
    return devices.is_out_of_memory(error) or signals.is_from_a_handler(error)
