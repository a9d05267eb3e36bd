"""Fails the test that leaves a stand-in behind, and not whichever later test trips over it."""

import contextlib
import sys

_CONSTANT = ("rocm_boost", "torch.version")
# Hosts patch these as they are imported, so here only what a test wrote counts.
_SHARED = ("torch.cuda", "torch.nn.functional")


def _public_names():
    return {
        (name, attribute): value
        for name, module in list(sys.modules.items())
        if module and (name.startswith(_CONSTANT) or name in _SHARED)
        for attribute, value in vars(module).items()
        if not attribute.startswith("_") or attribute == "__version__"
    }


def _is_stand_in(key, value):
    if key[0] in _SHARED:
        return str(getattr(value, "__module__", "")).startswith(("tests.", "unittest."))
    return True


@contextlib.contextmanager
def none_left_behind():
    before = _public_names()
    yield
    left = [
        key
        for key, value in _public_names().items()
        if before.get(key, value) is not value and _is_stand_in(key, value)
    ]
    for module, attribute in left:
        setattr(sys.modules[module], attribute, before[module, attribute])
    assert not left, f"the test left a stand-in for {', '.join(map('.'.join, left))}"
