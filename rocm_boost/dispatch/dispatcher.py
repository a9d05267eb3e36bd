"""The one place where a call is looked up, decided and run, whatever its kind or host."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from rocm_boost import log
from rocm_boost.dispatch.call import Call, Spec
from rocm_boost.dispatch.decision import Decision, PatchKind
from rocm_boost.dispatch.patch import Patch
from rocm_boost.dispatch.patch_at_site import PatchAtSite
from rocm_boost.dispatch.site import Host, Site
from rocm_boost.dispatch.stored import StoredResults
from rocm_boost.hardware import devices
from rocm_boost.hardware.devices import Device
from rocm_boost.state import process
from rocm_boost.tuning import conditions, signals
from rocm_boost.tuning.trial_call import Runner, run_stock
from rocm_boost.verdicts import Why

T = TypeVar("T")

UNDECIDED: Any = object()
_MAX_PLANS = 4096  # A server sees endless lengths.


class Dispatcher:
    """Serves one site. It decides once for each signature, and keeps the answer as a plan.

    A *signature* is any hashable value that differs between calls whose specs differ, and so
    includes `is_replayed()`. An *outline* is a cheaper one, of sizes, dtype and device alone.

    A failure while deciding never reaches the caller: it warns, and stops the site's speed-ups.
    """

    def __init__(
        self,
        site: Site,
        host: Host,
        patches: Sequence[PatchAtSite],
        is_batch_invariant: Callable[[], bool],
    ) -> None:
        self.site = site
        self.patches = sorted(patches, key=lambda each: not each.patch.repair)
        self.declined: set[Hashable] = set()
        """Signatures and outlines that get the stock call. A hot site looks here first."""
        self.plans: dict[Hashable, Runner | None] = {}
        """What `plan_for` has answered, by signature."""
        self._stored = StoredResults(site, host, self.patches)
        self.is_batch_invariant = is_batch_invariant

    def run(self, call: Call) -> Any:
        """Make the call, patched or stock. Its spec serves as its signature."""
        try:
            spec = call.describe()
            hash(spec)
        except Exception as error:
            cause = signals.our_failure(error)
        else:
            return (self.plan_for(call, (spec, conditions.is_replayed())) or run_stock)(call)
        result = call.stock()  # If this raises too, the input was at fault, and we were not.
        self._stop(self.patches, cause)
        return result

    def plan_for(
        self, call: Call, signature: Hashable, outline: Hashable | None = None
    ) -> Runner | None:
        """The function that makes calls of this signature, or None for stock."""
        plan: Runner | None = self.plans.get(signature, UNDECIDED)
        if plan is UNDECIDED:
            plan = self.safely(functools.partial(self._decide, call, signature, outline))
            self._keep(signature, plan)
        return plan

    def settle(self, template: Call) -> bool:
        """Run a call's trial before any such call is made: at load time, or while it is traced.

        Only the layout of the template's tensors is read. Returns whether a speed-up may take such
        calls.
        """
        return bool(self.safely(lambda: self._decision_for(template).settle(template)))

    def rehearse(self, template: Call) -> None:
        """`settle`, and compile the winner by running it. The template must be a valid call."""
        if self.settle(template):
            self.safely(lambda: self._decision_for(template).compile_for(template))

    def when_tracing(
        self, describe: Callable[[], Spec], template: Callable[[], Call] | None, *, is_fixed: bool
    ) -> PatchKind | None:
        """What may take a traced call.

        `describe` gives it at the largest sizes that the graph could meet, and `template` makes it
        at the sizes that it is being traced with, if those are known. `is_fixed` says that the
        graph will meet no others.
        """

        def kind() -> PatchKind | None:
            largest = self._decision(describe())
            if largest.is_repaired or not largest.has_speed_ups:
                return PatchKind.REPAIR if largest.is_repaired else None
            call = _if_it_fits(template)
            if call and is_fixed:  # Decided now, so that a graph that stays stock is left as it is.
                is_wanted = self.settle(call)
            else:
                # The op costs Python on every call, so small calls get it only under `tune`.
                is_wanted = (
                    process.settings.tuning
                    or largest.may_take_other_sizes()
                    or (call is not None and self._decision_for(call).is_on_trial())
                )
            return PatchKind.SPEED_UP if is_wanted else None

        return self.safely(kind)

    def decline(self, outline: Hashable) -> None:
        """Give the stock call to an outline that lies within one that has been declined."""
        self._make_room()
        self.declined.add(outline)

    def decline_all(self, reason: str) -> None:
        """For calls that no patch could take. The reason serves as their signature."""
        if reason not in self.declined:
            self.declined.add(reason)
            process.note_obstacle(self.site.name, Why.UNSUPPORTED, reason)
            for each in self.patches:
                each.decline(Why.UNSUPPORTED, reason)

    def forget_plans(self) -> None:
        self.plans.clear()
        self.declined.clear()

    def safely(self, step: Callable[[], T]) -> T | None:
        """None if the step fails, which stops this site's speed-ups."""
        try:
            return step()
        except Exception as error:
            self._stop(self.patches, signals.our_failure(error))
            return None

    def _keep(self, signature: Hashable, plan: Runner | None) -> None:
        self._make_room()
        self.plans[signature] = plan
        if plan is None:
            self.declined.add(signature)

    def _make_room(self) -> None:
        if max(len(self.plans), len(self.declined)) >= _MAX_PLANS:
            self.forget_plans()

    def _decide(self, call: Call, signature: Hashable, outline: Hashable | None) -> Runner | None:
        if runner := call.preflight(self.can_rescue, functools.partial(self._run_as, signature)):
            return runner
        spec = _describe(call)
        decision, for_graph = self._decision(spec), None
        try:
            plan = decision.plan()
            if spec.replayed and not process.thread.is_warming_up:
                decision.note_capture()
            if decision.has_speed_ups:
                for_graph = self._capture_to_prepare(spec)
        except Exception as error:  # A fault in measuring must not cost a repair.
            speed_ups = [each for each in self.patches if not each.patch.repair]
            self._stop(speed_ups, signals.our_failure(error))
            plan, outline = decision.plan_for(None), None
        plan = plan and call.like_stock(plan)
        if for_graph:
            return functools.partial(self._rehearse_and_run, for_graph, signature, plan)
        if plan is None and outline is not None and decision.is_settled_by_sizes():
            self.declined.add(outline)
        return plan

    def _capture_to_prepare(self, spec: Spec) -> Decision | None:
        """The decision for this eager call in a graph, if an earlier run captured such a call."""
        for_graph = dataclasses.replace(spec, replayed=True)
        if spec.replayed or not (for_graph.size and self._stored.expects_captures(spec.device)):
            return None
        decision = self._decision(for_graph)
        return decision if decision.awaits_capture() else None

    def _rehearse_and_run(
        self, for_graph: Decision, signature: Hashable, plan: Runner | None, call: Call
    ) -> Any:
        self.safely(functools.partial(for_graph.rehearse, call))
        self._keep(signature, plan)
        return (plan or run_stock)(call)

    def _decision_for(self, call: Call) -> Decision:
        return self._decision(_describe(call))

    def _run_as(self, signature: Hashable, call: Call, answer: Hashable) -> Any:
        return (self.plan_for(call, (signature, answer)) or run_stock)(call)

    def _decision(self, spec: Spec) -> Decision:
        patches = self.patches if process.is_running else []
        if choice := self.site.users_choice():
            process.note_obstacle(self.site.name, Why.NOT_CHOSEN, choice)
            for each in patches:
                each.decline(Why.NOT_CHOSEN, choice)
            patches = []
        return Decision(spec, patches, self._stored, self.is_batch_invariant, self.forget_plans)

    def _stop(self, patches: Sequence[PatchAtSite], cause: str) -> None:
        for each in patches:
            each.tally.failure = cause
        process.note_activity()
        risk = ", and its output may be wrong" if any(p.patch.mends_output for p in patches) else ""
        log.warn_once(
            "routing",
            "could not route a call at %s (%s). The stock call runs instead%s",
            *(self.site.name, cause, risk),
        )

    # What the site's patches could do on a card, before any call has come.

    @property
    def is_switched_off(self) -> bool:
        """Whether kill switches leave this site nothing to do."""
        served, disabled = self.site.serves, process.settings.disabled
        if isinstance(served, Patch):
            return served.name in disabled or self.site.name in disabled
        return all(each.is_disabled for each in self.patches)

    def could_apply_on(self, device: Device) -> bool:
        on = [each for each in self.patches if not each.is_disabled]
        if any(each.is_enabled or device.arch in each.gate for each in on):
            return True
        has_speed_up = any(not each.patch.repair for each in on)
        return has_speed_up and (conditions.are_on(device) or self._stored.exist_for(device))

    def can_rescue(self, device: Device) -> bool:
        return (
            process.is_running
            and device.is_gpu
            and any(
                p.patch.rescue and not p.is_disabled and device.arch in p.gate for p in self.patches
            )
        )

    def repairs_for(self, gpus: Sequence[Device]) -> list[str]:
        """The repairs without which output on these cards may be wrong. Unknown cards need any."""
        archs = {gpu.arch for gpu in gpus}
        return [
            each.name
            for each in self.patches
            if each.patch.mends_output
            and not each.is_disabled
            and (each.is_enabled or not archs or archs & each.gate)
        ]

    @property
    def is_active(self) -> bool:
        """A wrapper can outlive its kill switch, under someone else's or in a cached graph."""
        return process.is_running and not self.is_switched_off


def _describe(call: Call) -> Spec:
    spec = call.describe()
    return dataclasses.replace(spec, replayed=True) if conditions.is_replayed() else spec


def _if_it_fits(template: Callable[[], Call] | None) -> Call | None:
    try:
        return template() if template else None
    except RuntimeError as error:
        if devices.is_out_of_memory(error):
            return None
        raise
