"""Fails the test that leaves a stand-in behind, and not whichever later test trips over it."""

import contextlib
import itertools
import operator
import sys

_CONSTANT = ("rocm_boost", "torch.version")
# Hosts patch these as they are imported, so here only what a test wrote counts.
_SHARED = ("torch.cuda", "torch.nn.functional")


def _namespaces():
    return {
        name: vars(module)
        for name, module in list(sys.modules.items())
        if module and (name.startswith(_CONSTANT) or name in _SHARED)
    }


def _changed(before, now):
    """The public names whose values are others now. Every test pays for this, hence the `map`."""
    same = map(operator.is_, before.values(), map(now.get, before, before.values()))
    changed = itertools.compress(before, map(operator.not_, same))
    return [name for name in changed if not name.startswith("_") or name == "__version__"]


def _is_stand_in(module, value):
    if module in _SHARED:
        return str(getattr(value, "__module__", "")).startswith(("tests.", "unittest."))
    return True


@contextlib.contextmanager
def none_left_behind():
    namespaces = _namespaces()
    before = {module: dict(names) for module, names in namespaces.items()}
    yield
    left = [
        (module, name)
        for module, now in namespaces.items()
        for name in _changed(before[module], now)
        if _is_stand_in(module, now[name])
    ]
    for module, name in left:
        namespaces[module][name] = before[module][name]
    assert not left, f"the test left a stand-in for {', '.join(map('.'.join, left))}"
