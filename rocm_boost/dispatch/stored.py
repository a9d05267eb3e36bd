"""The stored results of one site: which of them speaks for a call, and what it says."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from rocm_boost import log
from rocm_boost.dispatch.call import Spec
from rocm_boost.dispatch.patch_at_site import PatchAtSite
from rocm_boost.dispatch.site import Host, Site
from rocm_boost.hardware.devices import Device
from rocm_boost.state import process
from rocm_boost.tuning import crashes, results, store, verdict
from rocm_boost.tuning.results import STOCK, Candidate, Key, Result, Stack, Timing

_MAX_PARTS = 4
_GPU_BOUND_MS = 0.2
"""A stock call this long is not waiting for Python, so what beats it also does in a graph."""


class Found(NamedTuple):
    key: Key | None
    """Where a trial of this call would store its result. None if it is to have none."""
    result: Result | None
    """What is stored there."""
    guide: Result | None
    """What decides the call for now: `result`, or the nearest thing to it."""


class StoredResults:
    def __init__(self, site: Site, host: Host, patches: Sequence[PatchAtSite]) -> None:
        self._site, self._host, self._patches = site.name, host, patches

    def exist_for(self, device: Device) -> bool:
        return any(True for _ in self._here(device))

    def expects_captures(self, device: Device) -> bool:
        return device.is_gpu and any(result.unannounced for result in self._here(device))

    def has_a_win(self, spec: Spec, patches: Sequence[PatchAtSite]) -> bool:
        """Whether one of these patches has won for the spec's shape, at any size."""
        names = {each.name for each in patches}
        return spec.device.is_gpu and any(
            result.key.shape == spec.shape and result.choice and result.choice.patch in names
            for result in self._here(spec.device)
        )

    def look_up(
        self, spec: Spec, shipped: Candidate | None, candidates: Sequence[Candidate], repaired: bool
    ) -> Found:
        shape = spec.shape + (", repaired" if repaired else "")
        key = Key(self._stack(spec.device), self._site, shape, str(spec.size), spec.replayed)
        found = self._under_settings(
            key.within_rule_of(shipped.patch) if shipped else key, spec, candidates
        )
        if not spec.replayed or (found.guide and found.guide.choice):
            return found
        eager = dataclasses.replace(spec, replayed=False)
        guide = self.look_up(eager, shipped, candidates, repaired).guide if eager.size else None
        is_like_replay = guide and (guide.ms(STOCK) or _GPU_BOUND_MS) >= _GPU_BOUND_MS
        return found._replace(guide=guide) if is_like_replay else found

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

    def expect_captures(self, key: Key) -> None:
        kept = store.current()
        kept.refresh()
        kept.put(dataclasses.replace(kept.get(key) or Result(key), unannounced=True))

    def _stack(self, device: Device) -> Stack:
        return Stack.of(device, self._host.release())

    def _here(self, device: Device) -> Iterable[Result]:
        stored = store.current().of(self._stack(device))
        return (result for key, result in stored.items() if key.site == self._site)

    def _under_settings(self, key: Key, spec: Spec, candidates: Sequence[Candidate]) -> Found:
        """If the user's settings change who races, the result gets a key that names them.

        A final result for the default candidates serves any settings that leave its winner on.
        """
        default, changes = _part_for(key, spec), self._changes()
        if not changes:
            return default
        if (result := default.result) and result.choice:
            adjusted = {each.name for each in self._patches if each.user_values}
            is_on = result.choice.patch in {c.patch for c in (STOCK, *candidates)}
            if is_on and verdict.is_final(
                result, [c for c in candidates if c.patch not in adjusted]
            ):
                return Found(None, result, result)
        own = _part_for(key._replace(size=f"{key.size}, with {changes}"[:1000]), spec)
        return own if own.result and own.result.choice else own._replace(guide=default.guide)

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


def _part_for(key: Key, spec: Spec) -> Found:
    for part in range(1, _MAX_PARTS + 1):
        key = key._replace(part=part)
        result = store.current().get(key)
        if result is None or result.covers(spec.sizes):
            return Found(key, result, result)
    return Found(None, None, None)


def _runner_up(
    result: Result, incumbent: Candidate, is_usable: Callable[[Candidate], bool]
) -> Candidate:
    """For when the winner is switched off or has failed, or there is none yet."""
    if not is_usable(incumbent) or incumbent == crashes.suspect(result):
        incumbent = STOCK
    times = {t.candidate: t.ms for t in result.timings if t.ms and is_usable(t.candidate)}
    best = min(times, key=times.__getitem__, default=incumbent)
    is_better = incumbent in times and times[best] * verdict.MARGIN < times[incumbent]
    return best if is_better else incumbent
