"""Takes every patch through the contract in one process, and writes down what it sees.

Run as `python -m tests.contract.child SCENARIO FILE`. Only the `life` scenario calls the package's
Python interface: the others are patched by the `.pth` file alone.
"""

import contextlib
import dataclasses
import importlib
import io
import json
import os
import sys
from pathlib import Path

if sys.argv[1] == "torch-first":  # Before the helpers, which import parts of the package.
    importlib.import_module("torch")

import rocm_boost
from rocm_boost import registry
from rocm_boost.bench import workloads
from rocm_boost.patches import PATCHES
from rocm_boost.state import process
from tests.contract import subjects


def set_variables(**values):
    for name, value in values.items():
        os.environ[f"ROCM_BOOST_{name.upper()}"] = value


def import_something_else():
    """An import of a host's module that no patch concerns."""
    sys.modules.pop("diffusers.dependency_versions_table", None)
    importlib.import_module("diffusers.dependency_versions_table")


def calls_at_own_site(patch, example):
    """torch's sites would hide a host's site that has stopped working."""
    sites = registry.sites_of(patch)
    at_torch = sum(process.tally(patch.name, site.name).calls for site in sites if site.catch_all)
    host = workloads.host_of(example.workload)
    has_own = any(site.host == host and not site.catch_all for site in sites)
    return process.calls(patch.name) - at_torch if has_own else at_torch


def observe(patch, examples):
    """Run the examples, and say for each whether the patch ran and what came out."""
    seen = {}
    for example in examples:
        job, before = subjects.build(example), calls_at_own_site(patch, example)
        output = job.run()
        seen[example.title] = {
            "calls": calls_at_own_site(patch, example) - before,
            "digest": subjects.digest(output),
            "error": subjects.error_of(output, job.reference()),
        }
    return {"examples": seen, "variable": patch.variable and os.environ.get(patch.variable.name)}


def each_patch_in_turn():
    seen = {}
    for patch in subjects.ENABLEABLE:
        set_variables(enable=patch.name)
        import_something_else()
        seen[patch.name] = observe(patch, subjects.one_for_each_workload(patch))
    return seen


def import_order(scenario):
    had_torch = "torch" in sys.modules
    if scenario == "variables-between":
        subjects.import_leaves(subjects.SITES[::2])
        set_variables(arch=subjects.ARCH, set=subjects.NO_LIMITS)
    subjects.import_leaves(subjects.SITES[::-1] if scenario == "leaf-first" else subjects.SITES)
    return {
        "had_torch": had_torch,
        "wrapt": sys.modules["wrapt"].__version__,
        # Before any further import gives the engine a second chance.
        "sites": {name: verdict.state.value for name, verdict in process.sites.items()},
        "patches": each_patch_in_turn(),
        "undone": undo_everything(),
    }


def undo_everything():
    """The places that held an object of ours, and those that still do after `deactivate`."""
    before = subjects.our_objects()
    rocm_boost.deactivate()
    return {"before": before, "after": subjects.our_objects()}


@contextlib.contextmanager
def stderr_lines():
    lines = []
    with contextlib.redirect_stderr(io.StringIO()) as stream:
        yield lines
    lines += [line for line in stream.getvalue().splitlines() if line.startswith("rocm-boost: ")]


def life():
    """Without ROCm at first, so that the stock objects and outputs are known."""
    subjects.import_leaves()
    few = {patch.name: subjects.one_for_each_workload(patch) for patch in PATCHES}
    stock = {patch.name: observe(patch, few[patch.name]) for patch in PATCHES}
    objects, environ = subjects.host_objects(), dict(os.environ)
    inert = {
        "modules": [name for name in sys.modules if name.startswith(("wrapt", "rocm_boost.calls"))],
        "sites": list(process.sites),
        "marked": subjects.our_objects(),
    }
    set_variables(arch=subjects.ARCH, set=subjects.NO_LIMITS)
    patches = {
        patch.name: life_of(patch, few[patch.name], objects) for patch in subjects.ENABLEABLE
    }
    changed = {name for name, _ in os.environ.items() ^ environ.items()}
    return {
        "inert": inert,
        "stock": stock,
        "patches": patches,
        "declines": declines(),
        "variables_left": sorted(changed & {p.variable.name for p in subjects.WITH_A_VARIABLE}),
    }


def life_of(patch, few, objects):
    seen, others = {}, ",".join(other.name for other in PATCHES if other is not patch)
    set_variables(enable=patch.name, disable=others, log="info")
    with stderr_lines() as seen["log"]:
        rocm_boost.activate()
        seen["activated"] = observe(patch, patch.examples)
        seen["status"] = next(p for p in rocm_boost.status()["patches"] if p["name"] == patch.name)
        seen["replaced"], patched = [*subjects.replaced(objects)], subjects.host_objects()

        rocm_boost.activate()
        rocm_boost._hook.install()
        seen["replaced_again"] = [*subjects.replaced(patched)]

        rocm_boost.deactivate()
        seen["left_by_undo"] = [*subjects.replaced(objects)]
        seen["undone"] = observe(patch, [])

        rocm_boost.activate()
        seen["reactivated"] = observe(patch, few[-1:])

    # The other patches keep the sites that they share with this one.
    set_variables(disable=patch.name)
    rocm_boost.activate()
    seen["killed"] = observe(patch, few)
    seen["killed_status"] = next(
        p for p in rocm_boost.status()["patches"] if p["name"] == patch.name
    )
    set_variables(disable="all")
    rocm_boost.activate()
    seen["left_by_all"] = [*subjects.replaced(objects)]
    rocm_boost.deactivate()
    return seen


def declines():
    """With no rule for this card, every patch declines: twice, on two shapes."""
    set_variables(enable="", disable="", log="debug")
    with stderr_lines() as lines:
        rocm_boost.activate()
        for patch in PATCHES:
            for example in subjects.one_for_each_workload(patch)[-1:]:
                subjects.build(example).run()
                subjects.build(dataclasses.replace(example, dtype="float16")).run()
    rocm_boost.deactivate()
    return lines


if __name__ == "__main__":
    scenario, file = sys.argv[1:]
    Path(file).write_text(json.dumps(life() if scenario == "life" else import_order(scenario)))
