"""What the contract needs to know of a patch, all of it read from the patch's record."""

import functools
import hashlib
import importlib
import sys
from types import FunctionType, ModuleType

from rocm_boost import installed, registry
from rocm_boost.bench import workloads
from rocm_boost.patches import PATCHES
from rocm_boost.patching.swaps import MARK
from tests.rig.boost import BY_NAME, no_limits

ARCH = "gfx942"
"""No shipped rule covers a healthy one, so a patch runs only where a test enables it."""
NO_LIMITS = no_limits(*BY_NAME)
OF_CALLS = [patch for patch in PATCHES if patch.implementations]
WITH_A_VARIABLE = [patch for patch in PATCHES if patch.variable]
AT_LOAD_TIME = [patch for patch in PATCHES if patch not in (*OF_CALLS, *WITH_A_VARIABLE)]
ENABLEABLE = [patch for patch in PATCHES if patch not in AT_LOAD_TIME]
SITES = [site for site in registry.SITES if site.serves not in AT_LOAD_TIME]


def hosts_sites(patch):
    """Those that replace an object in a module. `test_torch_kernel.py` covers the other."""
    return [site for site in registry.sites_of(patch) if not site.catch_all]


def name_of(record):
    return record.name


def leaf(site):
    """The site's module in the installed release."""
    found = list(filter(installed.module_file, site.modules))
    assert found, f"{site.name} names no installed module: {', '.join(site.modules)}"
    return found[0]


def import_leaves(sites=SITES):
    for site in sites:
        importlib.import_module(leaf(site))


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
    leaves = {name for site in SITES if not site.catch_all for name in site.modules}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in registry.LIBRARIES:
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
        if (type(value) is FunctionType and any(n.startswith(MARK) for n in vars(value)))
        or (type(value).__name__ == "ModuleView" and not _is_ours(key))
        or issubclass(type(value), getattr(sys.modules.get("wrapt"), "ObjectProxy", ()))
    ]
