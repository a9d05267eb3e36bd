"""Fails the test that leaves a stand-in behind, and not whichever later test trips over it."""

import contextlib
import sys

_WATCHED = ("rocm_boost", "torch.version", "torch.cuda", "torch.nn.functional")
_STATE = {("rocm_boost.settings", "current")}


def _public_names():
    return {
        (name, attribute): value
        for name, module in list(sys.modules.items())
        if module and name.startswith(_WATCHED)
        for attribute, value in vars(module).items()
        if not attribute.startswith("_") or attribute == "__version__"
    }


@contextlib.contextmanager
def none_left_behind():
    before = _public_names()
    yield
    after = _public_names()
    left = sorted(key for key in (before.keys() & after) - _STATE if after[key] is not before[key])
    for module, attribute in left:
        setattr(sys.modules[module], attribute, before[module, attribute])
    assert not left, f"the test left a stand-in for {', '.join(map('.'.join, left))}"
