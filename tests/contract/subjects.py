"""What the contract needs to know of a patch, all of it read from the patch's record."""

import functools
import hashlib
import importlib
import sys
from types import FunctionType, ModuleType

from rocm_boost import installed, workloads
from rocm_boost.patches import PATCHES
from tests.rig.boost import BY_NAME, no_limits

ARCH = "gfx942"
"""No shipped rule covers a healthy one, so a patch runs only where a test enables it."""
NO_LIMITS = no_limits(*BY_NAME)
WITH_SITES = [patch for patch in PATCHES if patch.sites]
WITH_A_VARIABLE = [patch for patch in PATCHES if patch.variable]
SEAMS = list(dict.fromkeys(site.seam for patch in PATCHES for site in patch.sites))


def name_of(record):
    return record.name


def leaf(seam):
    """The seam's module in the installed release."""
    return next(name for name in seam.modules if installed.module_file(name))


def import_leaves(seams=SEAMS):
    for seam in seams:
        importlib.import_module(leaf(seam))


def one_for_each_workload(patch):
    return list({example.workload: example for example in reversed(patch.examples)}.values())


def build(example):
    shape = {**example.shape, **example.small}
    return workloads.build(example.workload, device(), example.dtype, **shape)


@functools.cache
def device():
    return "cuda" if importlib.import_module("torch").cuda.is_available() else "cpu"


def digest(tensor):
    """Equal only for equal bits."""
    return hashlib.sha256(tensor.float().cpu().contiguous().numpy().tobytes()).hexdigest()


def error_of(output, reference):
    return float((output.double() - reference).norm() / reference.norm())


def _namespaces():
    """Wherever a patch could replace something: the hosts' globals, and their classes' tables."""
    leaves = {name for seam in SEAMS for name in seam.modules}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in workloads.HOSTS:
            yield f"{name}:", vars(module)
        for cls in vars(module).values() if name in leaves else ():
            if issubclass(type(cls), type) and cls.__module__ == name:
                place = f"{name}:{cls.__name__}."
                yield place, vars(cls)
                yield from ((f"{place}{k}.", v) for k, v in vars(cls).items() if type(v) is dict)


def host_objects():
    return {place: dict(namespace) for place, namespace in _namespaces()}


def replaced(before):
    """The code that is no longer where it was, by place. Plain data changes as a host runs."""
    return {
        f"{place}{key}": old
        for place, now in _namespaces()
        for key, old in before.get(place, {}).items()
        if now.get(key) is not old and _is_code(old) and not _is_ours(key)
    }


def _is_code(value):
    is_kernel = type(value).__module__.startswith(("triton", "rocm_boost"))
    return callable(value) or type(value) is ModuleType or is_kernel


def _is_ours(name):
    """A global that we add to a host replaces nothing, and only our copy of its code reads it."""
    return isinstance(name, str) and name.startswith("_rocm_boost")


def our_objects():
    """The places that hold a replacement. Hosts keep placeholders that raise when touched."""
    return [
        f"{place}{key}"
        for place, namespace in _namespaces()
        for key, value in namespace.items()
        if (type(value) is FunctionType and "_self_rocm_boost" in vars(value))
        or (type(value).__name__ == "ModuleView" and not _is_ours(key))
        or issubclass(type(value), getattr(sys.modules.get("wrapt"), "ObjectProxy", ()))
    ]
