"""The calls at the edges of a shape class, where a winner is most likely to lose."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rocm_boost.tuning.trial_call import TrialSpec

_MAX_GROWTH = 16
"""Some classes have no upper edge. With this much more work, the GPU is full."""

Test = Callable[[TrialSpec], bool]


def smallest(spec: TrialSpec, is_in_class: Test) -> list[TrialSpec]:
    """Shrinks `sizes` in both orders, since a call with few keys is unlike one with few queries."""
    names = list(spec.sizes)
    found = (_moved_to_edge(spec, order, is_in_class, down=True) for order in (names, names[::-1]))
    return _without_repeats(spec, *found)


def largest(spec: TrialSpec, is_in_class: Test) -> list[TrialSpec]:
    def is_allowed(other: TrialSpec) -> bool:
        return other.work <= spec.work * _MAX_GROWTH and is_in_class(other)

    return _without_repeats(spec, _moved_to_edge(spec, list(spec.sizes), is_allowed, down=False))


def halved_until(spec: TrialSpec, is_small: Test) -> TrialSpec:
    """The same call with its largest sizes halved, as often as it takes."""
    while not is_small(spec):
        name = max(spec.sizes, key=spec.sizes.__getitem__)
        smaller = spec.resized(name, -(-spec.sizes[name] // 2))
        if smaller.work >= spec.work:
            break
        spec = smaller
    return spec


def _moved_to_edge(
    spec: TrialSpec, names: Sequence[str], is_allowed: Test, *, down: bool
) -> TrialSpec:
    for name in [*names, *names]:  # Twice, since moving one size can make room for another.
        inside = spec.sizes[name]
        outside = 0 if down else inside * _MAX_GROWTH + 1
        while abs(inside - outside) > 1:
            middle = (inside + outside) // 2
            if is_allowed(spec.resized(name, middle)):
                inside = middle
            else:
                outside = middle
        if inside != spec.sizes[name]:
            spec = spec.resized(name, inside)
    return spec


def _without_repeats(own: TrialSpec, *found: TrialSpec) -> list[TrialSpec]:
    by_sizes = {tuple(spec.sizes.values()): spec for spec in found}
    return [spec for spec in by_sizes.values() if spec.sizes != own.sizes]
