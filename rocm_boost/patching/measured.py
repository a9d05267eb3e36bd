"""The part of a decision that rests on measurements: stored results, and new trials."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence

from rocm_boost import log, settings
from rocm_boost.patching import pending
from rocm_boost.patching.choices import Choice, Member, interleave
from rocm_boost.patching.plans import run_stock
from rocm_boost.patching.records import Facts, Seam
from rocm_boost.tuning import conditions, results, store, toolchain, trial
from rocm_boost.tuning.race import MARGIN
from rocm_boost.tuning.results import STOCK, Key, Result, Stack, Timing, Way
from rocm_boost.tuning.trial import Runner

COMPILED = "compiled code gets no trial, and nothing is stored for it"


class Measured:
    def __init__(
        self,
        seam: Seam,
        facts: Facts,
        members: Sequence[Member],
        repair: Choice | None = None,
        everyone: Sequence[Member] = (),
    ) -> None:
        """`members` are the speed-ups that admit the call, out of `everyone` at the seam."""
        self._seam, self._facts, self._repair = seam, facts, repair
        self._members, self._everyone = members, everyone
        self._shipped: Choice | None = None
        self._key: Key | None = None

    @functools.cached_property
    def _stack(self) -> Stack:
        return Stack.of(self._facts.device, self._seam.host)

    def could_matter(self) -> bool:
        """Whether a trial or a stored result could decide any call of these sizes."""
        device = self._facts.device
        if not (self._facts.size and device.is_gpu):
            return False
        return conditions.are_on(device) or any(
            key[:2] == (self._stack, self._seam.name) for key in store.current().all()
        )

    def has_any_win(self) -> bool:
        names = {member.patch.name for member in self._members}
        return self._facts.device.is_gpu and any(
            key[:3] == (self._stack, self._seam.name, self._facts.shape)
            and result.choice is not None
            and result.choice.patch in names
            for key, result in store.current().all().items()
        )

    def plan(
        self,
        shipped: Choice | None,
        plan_for: Callable[[Choice | None], Runner | None],
        replan: Callable[[], None],
    ) -> Runner | None:
        """A stored result, else a trial, else the shipped rule."""
        facts, self._shipped = self._facts, shipped

        def settled(choice: Choice | None, cause: str) -> Runner | None:
            for member in self._members if log.logger.isEnabledFor(logging.DEBUG) else ():
                member.pass_over(facts, choice, cause)
            return plan_for(choice)

        if cause := self._unmeasurable():
            return settled(shipped, cause)
        key, result = self._look_up()
        self._key = key
        choice = self._choice(result) if result else shipped
        if cause := self._no_trial(key, result):
            return settled(choice, cause)
        meanwhile = plan_for(choice)
        groups = [member.candidates(facts) for member in self._members]
        field = {**({shipped.way: shipped} if shipped else {}), **interleave(groups)}
        if not field:
            return meanwhile
        lean = (way for way, choice in field.items() if choice.member.patch.lean)
        contest = trial.Trial(
            key,
            facts.device,
            facts.example,
            {
                STOCK: self._repair.prepare if self._repair else lambda: run_stock,
                **{way: choice.prepare for way, choice in field.items()},
            },
            shipped.way if shipped else STOCK,
            frozenset(lean),
            repaired=self._repair is not None,
        )
        return pending.Pending(contest, meanwhile, lambda r: plan_for(self._choice(r)), replan).run

    def _unmeasurable(self) -> str | None:
        """Why neither a trial nor a stored result can decide the call, if neither can."""
        facts = self._facts
        causes = (
            not self._members and "no speed-up admits it",
            not facts.size and "it is too small to repay a trial",
            not facts.device.is_gpu and "only calls on a GPU are measured",
            facts.observed and "the program would see a trial's extra calls",
            conditions.is_batch_invariant() and "batch-invariant mode rules measurements out",
        )
        return next((cause for cause in causes if cause), None)

    def _no_trial(self, key: Key, result: Result | None) -> str | None:
        device = self._facts.device
        if result and trial.is_final(result):
            return f"it was measured here: {trial.describe(result)}"
        if pending.is_given_up(key):
            return "its trial was given up in this process"
        if settings.TRIAL in settings.current.disabled:
            return "trials are disabled"
        if not conditions.are_on(device):
            return f"{device.arch or device.name} gets trials only under `rocm-boost tune`"
        return COMPILED if self._facts.compiled else None

    def drop(self, choice: Choice) -> None:
        """Keep a way that failed to run from ever being chosen again for this class."""
        triton_cannot_start = choice.member.patch.own_kernel and toolchain.has_failed()
        if self._key is not None and not choice.member.patch.repair and not triton_cannot_start:
            kept = store.current()
            kept.refresh()
            result = kept.get(self._key) or Result(self._key)
            kept.put(result.noting(Timing(choice.way, results.FAILED)))

    def _look_up(self) -> tuple[Key, Result | None]:
        """The class's key, with its result if there is one."""
        shape = self._facts.shape + (", repaired" if self._repair else "")
        key = Key(self._stack, self._seam.name, shape, str(self._facts.size))
        # A rule's limits must not fall inside a class.
        keys = [_within(key, self._shipped.member) if self._shipped else key]
        if self._facts.compiled:  # Eager code measured it, perhaps under a rule that is eager only.
            keys += [_within(key, m) for m in self._everyone if m.covers(self._facts)]
        found = [self._under_settings(key) for key in keys]
        return next((entry for entry in found if entry[1]), found[0])

    def _under_settings(self, key: Key) -> tuple[Key, Result | None]:
        """A result from the default field of candidates serves any settings.

        A trial that the user's settings have changed is kept apart, so that it cannot outlive them.
        """
        result = store.current().get(key)
        if (result and trial.is_final(result)) or not (changes := self._changes()):
            return key, result
        key = key._replace(size=f"{key.size}, with {changes}"[:1000])
        return key, store.current().get(key) or result

    def _changes(self) -> str:
        chosen = settings.current
        changes = []
        for member in self._everyone:
            name = member.patch.name
            if member.patch.repair:
                continue
            if name in chosen.disabled or name in chosen.bad_tiles or member.tally.failure:
                changes.append(f"no {name}")
            else:
                changes += [f"{name}.{k}={v}" for k, v in sorted(member.user_values.items())]
        return " ".join(changes)

    def _choice(self, result: Result) -> Choice | None:
        members = {member.patch.name: member for member in self._members}

        def is_usable(way: Way) -> bool:
            return way == STOCK or (way.patch in members and way not in result.dropped)

        way = result.choice
        if way is None or not is_usable(way):
            way = self._runner_up(result, is_usable)
        if way == STOCK:
            return None
        if self._shipped and way == self._shipped.way:
            return self._shipped
        return self._revive(members[way.patch], way)

    def _runner_up(self, result: Result, is_usable: Callable[[Way], bool]) -> Way:
        """The winner is switched off or has failed, or there is none yet."""
        incumbent = self._shipped.way if self._shipped else STOCK
        if not is_usable(incumbent) or incumbent in result.running:
            incumbent = STOCK
        times = {t.way: t.ms for t in result.timings if t.ms and is_usable(t.way)}
        best = min(times, key=times.__getitem__, default=incumbent)
        is_better = incumbent in times and times[best] * MARGIN < times[incumbent]
        return best if is_better else incumbent

    def _revive(self, member: Member, way: Way) -> Choice | None:
        """Stored values are data: hold them to the patch's own limits."""
        values = dict(way.parameters)
        cause = member.patch.invalid(values)
        if not cause and not any(
            values.keys() == known.keys() for known in member.site.candidates(self._facts)
        ):
            cause = "its parameters do not belong to this site"
        if cause:
            log.warn_once("stored", "ignoring a stored result for %s: %s", self._seam.name, cause)
            return None
        return member.choose(self._facts, values)


def _within(key: Key, member: Member) -> Key:
    return key._replace(size=f"{key.size}, within the {member.patch.name} rule")
