"""The stored results of one site: which of them speaks for a call, and what it says."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rocm_boost import log
from rocm_boost.dispatch.call import Spec
from rocm_boost.dispatch.patch_at_site import PatchAtSite
from rocm_boost.dispatch.site import Host, Site
from rocm_boost.hardware.devices import Device
from rocm_boost.state import process
from rocm_boost.tuning import results, store, trial
from rocm_boost.tuning.race import MARGIN
from rocm_boost.tuning.results import STOCK, Candidate, Key, Result, Stack, Timing


class StoredResults:
    def __init__(self, site: Site, host: Host, patches: Sequence[PatchAtSite]) -> None:
        self._site, self._host, self._patches = site.name, host, patches

    def exist_for(self, device: Device) -> bool:
        place = (self._stack(device), self._site)
        return any(key[:2] == place for key in store.current().all())

    def has_a_win(self, spec: Spec, patches: Sequence[PatchAtSite]) -> bool:
        """Whether one of these patches has won for the spec's shape, at any size."""
        if not spec.device.is_gpu:
            return False
        place, names = (self._stack(spec.device), self._site, spec.shape), {p.name for p in patches}
        return any(
            key[:3] == place and result.choice is not None and result.choice.patch in names
            for key, result in store.current().all().items()
        )

    def look_up(
        self, spec: Spec, shipped: Candidate | None, *, repaired: bool
    ) -> tuple[Key, Result | None]:
        """The key of the call's shape class, with its result if there is one."""
        shape = spec.shape + (", repaired" if repaired else "")
        key = Key(self._stack(spec.device), self._site, shape, str(spec.size))
        keys = [key.within_rule_of(shipped.patch) if shipped else key]
        if spec.compiled:  # Eager code measured it, perhaps under a rule that is for eager code.
            rules = [each.name for each in self._patches if each.could_take_unmeasured(spec)]
            keys += map(key.within_rule_of, rules)
        found = [self._under_settings(key) for key in keys]
        return next((entry for entry in found if entry[1]), found[0])

    def choice(
        self, result: Result, spec: Spec, patches: Sequence[PatchAtSite], shipped: Candidate | None
    ) -> Candidate | None:
        """The result's best candidate among these patches, or None for the stock call."""
        by_name = {each.name: each for each in patches}

        def is_usable(candidate: Candidate) -> bool:
            is_here = candidate.patch in by_name and candidate not in result.dropped
            return candidate == STOCK or is_here

        best = result.choice
        if best is None or not is_usable(best):
            best = _runner_up(result, shipped or STOCK, is_usable)
        if best == STOCK:
            return None
        return shipped if best == shipped else self._checked(by_name[best.patch], spec, best)

    def ban(self, key: Key, candidate: Candidate) -> None:
        """Keep a candidate that failed to run from ever being chosen again for this class."""
        kept = store.current()
        kept.refresh()
        kept.put((kept.get(key) or Result(key)).noting(Timing(candidate, results.FAILED)))

    def _stack(self, device: Device) -> Stack:
        return Stack.of(device, self._host.release())

    def _under_settings(self, key: Key) -> tuple[Key, Result | None]:
        """A result from a trial of the default candidates serves any settings.

        If the user's settings change who races, the result gets a key that names those settings.
        """
        result = store.current().get(key)
        if (result and trial.is_final(result)) or not (changes := self._changes()):
            return key, result
        key = key._replace(size=f"{key.size}, with {changes}"[:1000])
        return key, store.current().get(key) or result

    def _changes(self) -> str:
        changes = []
        for each in self._patches:
            if each.patch.repair:
                continue
            if each.is_disabled or each.name in process.settings.bad_tiles or each.tally.failure:
                changes.append(f"no {each.name}")
            else:
                changes += [f"{each.name}.{k}={v}" for k, v in sorted(each.user_values.items())]
        return " ".join(changes)

    def _checked(self, patch: PatchAtSite, spec: Spec, stored: Candidate) -> Candidate | None:
        """A person may have edited the file, so its values must pass the patch's own checks."""
        values = dict(stored.parameters)
        cause = patch.patch.invalid(values)
        if not cause and not any(
            values.keys() == known.keys() for known in patch.implementation.candidates(spec)
        ):
            cause = "its parameters do not belong to this site"
        if cause:
            log.warn_once("stored", "ignoring a stored result for %s: %s", self._site, cause)
            return None
        return patch.candidate(spec, values)


def _runner_up(
    result: Result, incumbent: Candidate, is_usable: Callable[[Candidate], bool]
) -> Candidate:
    """For when the winner is switched off or has failed, or there is none yet."""
    if not is_usable(incumbent) or incumbent in result.running:
        incumbent = STOCK
    times = {t.candidate: t.ms for t in result.timings if t.ms and is_usable(t.candidate)}
    best = min(times, key=times.__getitem__, default=incumbent)
    is_better = incumbent in times and times[best] * MARGIN < times[incumbent]
    return best if is_better else incumbent
