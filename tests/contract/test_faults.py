"""A failure at each step of every patch: the stock result, one warning at most, an honest state."""

import contextlib
import functools
import inspect
import os
import re
import sys
from types import FunctionType

import pytest
import torch

from rocm_boost import installed, registry
from rocm_boost.hardware import devices
from rocm_boost.patches import PATCHES
from rocm_boost.patching import swaps
from rocm_boost.report import states
from rocm_boost.state import process
from rocm_boost.tuning import store
from tests.contract import subjects
from tests.contract.checks import TOLERANCE
from tests.rig.attention import kernel_that_does_not_launch
from tests.rig.boost import BY_NAME, boosted
from tests.rig.rocm_torch import rocm_torch

pytestmark = pytest.mark.slow

every_patch = pytest.mark.parametrize("patch", subjects.OF_CALLS, ids=subjects.name_of)
every_variable = pytest.mark.parametrize("patch", subjects.WITH_A_VARIABLE, ids=subjects.name_of)
REPAIRS = [patch for patch in PATCHES if patch.mends_output]
RISK = "may be wrong"


@pytest.fixture(scope="module", autouse=True)
def hosts():
    subjects.import_leaves()


def fail(*args, **kwargs):
    raise RuntimeError("injected")


def alone(patch, *sites_off, **variables):
    others = ",".join([*(other.name for other in PATCHES if other is not patch), *sites_off])
    defaults = {"arch": subjects.ARCH, "enable": patch.name, "disable": f"{others},trial"}
    return boosted(set=subjects.NO_LIMITS, **defaults | variables)


def entry(patch):
    return states.describe(patch, [devices.get(devices.CPU)])


def sites(patch):
    return {site["name"]: site["state"] for site in entry(patch)["sites"]}


class TakenCall:
    """A call that the patch takes, with the stock result."""

    known = {}  # noqa: RUF012

    def __init__(self, patch, in_torch):
        for example in subjects.one_for_each_workload(patch):
            if example.workload.startswith("torch:") != in_torch:
                continue
            self.job = subjects.build(example)
            with alone(patch) as boost:
                self.job.run()
                taken = [site["name"] for site in entry(patch)["sites"] if site["calls"]]
            if taken:
                assert boost.warnings == []
                (self.site,), self.stock = taken, self.job.run().clone()
                return
        raise AssertionError(f"{patch.name} takes none of its examples")

    @classmethod
    def of(cls, patch, in_torch=False):
        """Through a host's site, or else through `torch.sdpa`."""
        if (patch.name, in_torch) not in cls.known:
            cls.known[patch.name, in_torch] = cls(patch, in_torch)
        return cls.known[patch.name, in_torch]

    def gives_stock(self):
        output = self.job.run()
        same = torch.equal(output, self.stock)
        output.zero_()  # The next run must not pass on what this one left in the buffer.
        return same


def break_implementations(field, replacement):
    def inject(monkeypatch, patch):
        for implementation in patch.implementations:
            monkeypatch.setitem(vars(implementation), field, replacement)

    return inject


def break_detection(monkeypatch, patch):
    monkeypatch.setattr(devices, "_query", fail)


def break_installers(monkeypatch, patch):
    """They fail at their very end, having asked for every swap."""

    def and_fail(installer, *args):
        installer(*args)
        fail()

    for site in registry.sites_of(patch):
        monkeypatch.setitem(vars(site), "install", functools.partial(and_fail, site.install))


def break_last_swap(monkeypatch, patch):
    """The host refuses one more replacement, after all the real ones have been made."""

    def and_one_more(installer, module, asked, dispatcher):
        installer(module, asked, dispatcher)
        asked.add(swaps._Swap(swaps._Slot(lambda: None, fail), None, object(), None))

    for site in registry.sites_of(patch):
        monkeypatch.setitem(vars(site), "install", functools.partial(and_one_more, site.install))


STEPS = {
    "detect": break_detection,
    "install": break_installers,
    "swap": break_last_swap,
    "guard": break_implementations("guard", fail),
    "candidates": break_implementations("candidates", fail),
    "load-backend": break_implementations("prepare", fail),
    "run-backend": break_implementations("prepare", lambda *_: fail),
}


@pytest.mark.parametrize(
    ("patch", "in_torch"),
    [
        *(pytest.param(patch, False, id=patch.name) for patch in subjects.OF_CALLS),
        pytest.param(BY_NAME["wide-heads"], True, id="torch.sdpa"),
    ],
)
@pytest.mark.parametrize("step", STEPS)
def test_a_failing_step(patch, in_torch, step, monkeypatch):
    taken, objects = TakenCall.of(patch, in_torch), subjects.host_objects()
    with monkeypatch.context() as fault:
        STEPS[step](fault, patch)
        with alone(patch) as boost:
            assert taken.gives_stock()
            fault.undo()
            if (patch.repair or patch.repairs_its_gate) and step.endswith("backend"):
                # The stock call may be wrong, so one failed call does not end a repair.
                # One that only avoids a crash may give the stock bits.
                assert not taken.gives_stock() or patch.repairs_its_gate
                assert process.calls(patch.name) == process.tally(patch.name, taken.site).calls == 1
            else:
                assert taken.gives_stock(), "it must stay off"
                assert boost.calls(patch.name) == 0
            assert sites(patch)[taken.site] == "failed"
            if step in ("install", "swap"):
                assert subjects.replaced(objects) == {}
    (warning,) = boost.warnings
    assert "injected" in warning
    assert (RISK in warning or "without repairs" in warning) or not patch.mends_output
    assert subjects.replaced(objects) == {}


@every_patch
def test_a_failing_store(patch, monkeypatch):
    """Only a decision that is not forced reads the store, and a repair never needs it."""
    taken = TakenCall.of(patch)
    card = min(patch.implementations[0].gate) if patch.repair else subjects.ARCH
    fault = kernel_that_does_not_launch() if patch.rescue else contextlib.nullcontext()
    monkeypatch.setattr(store.Store, "_read", fail)
    for implementation in patch.implementations:  # The example may be too small for a trial.
        monkeypatch.setattr(implementation.kind, "size", "any size")
    with rocm_torch(card), fault, alone(patch, arch=None, enable=None) as boost:
        if patch.repair:
            assert subjects.error_of(taken.job.run(), taken.job.reference()) < TOLERANCE
            assert (boost.calls(patch.name), len(boost.warnings)) == (1, patch.rescue)
            assert "injected" not in str(boost.warnings)
        else:
            assert taken.gives_stock()
            (warning,) = boost.warnings
            assert "injected" in warning


@pytest.mark.parametrize("broken", PATCHES, ids=subjects.name_of)
def test_one_patch_failing_leaves_the_others_on(broken, monkeypatch):
    places = set(registry.sites_of(broken))
    neighbours = [p for p in subjects.OF_CALLS if places & set(registry.sites_of(p))]
    others = [p for p in neighbours or subjects.OF_CALLS if p is not broken and not p.own_kernel]
    taken_calls = {other.name: TakenCall.of(other) for other in others[:2]}
    break_implementations("guard", fail)(monkeypatch, broken)
    if broken.variable:
        monkeypatch.setitem(vars(broken.variable), "predict", fail)
    for name, taken in taken_calls.items():
        variables = ",".join(patch.name for patch in subjects.WITH_A_VARIABLE)
        enable = f"{broken.name},{name},{variables}"
        with boosted(arch=subjects.ARCH, set=subjects.NO_LIMITS, enable=enable) as boost:
            taken.job.run()
            assert boost.calls(name) > 0
            assert len(boost.warnings) <= 1
            for patch in subjects.WITH_A_VARIABLE:
                assert (patch.variable.name in os.environ) == (patch is not broken)


@every_variable
@pytest.mark.parametrize("step", ["detect", "guard", "apply"])
def test_a_failing_step_of_a_variable(patch, step, monkeypatch):
    with rocm_torch("gfx1201", started=False) as machine, monkeypatch.context() as fault:
        if step == "detect":
            fault.setattr(torch.cuda, "_lazy_call", fail)
        else:
            field, value = ("predict", fail) if step == "guard" else ("value", "\0")
            fault.setitem(vars(patch.variable), field, value)
        with alone(patch, arch=None, enable=patch.name * (step == "apply")) as boost:
            machine.start()
            assert patch.variable.name not in os.environ
            assert entry(patch)["state"] == "failed"
            assert len(boost.warnings) == 1


@pytest.mark.parametrize(
    "patch", [p for p in subjects.WITH_A_VARIABLE if p.variable.measure], ids=subjects.name_of
)
@pytest.mark.parametrize("step", ["backend", "store"])
def test_a_failing_trial_of_a_variable(patch, step, monkeypatch):
    monkeypatch.setattr(installed, "aotriton_version", lambda: (0, 11, 2))
    monkeypatch.setitem(vars(patch.variable), "measure", fail)
    with rocm_torch("gfx1150", started=False) as machine:
        others = ",".join(other.name for other in PATCHES if other is not patch)
        with boosted(disable=others) as boost:
            with monkeypatch.context() as fault:
                if step == "store":
                    fault.setattr(store, "current", fail)
                machine.start()
            assert patch.variable.name not in os.environ
            assert entry(patch)["state"] == "failed"
            assert len(boost.warnings) == 1


@functools.cache
def targets(site):
    """The stock objects that are replaced in the site's module, by place."""
    objects, prefix = subjects.host_objects(), f"{subjects.leaf(site)}:"
    with boosted(arch=subjects.ARCH):
        places = subjects.replaced(objects)
    return {p.removeprefix(prefix): stock for p, stock in places.items() if p.startswith(prefix)}


def rename(fault, module, found):
    for name in {place.partition(".")[0] for place in found}:
        fault.setattr(module, f"{name}_v2", getattr(module, name), raising=False)
        fault.delattr(module, name)


def resign(fault, module, found):
    for name, target in found.items():
        if hasattr(target, "arg_names"):
            fault.setattr(target, "arg_names", [f"{each}_v2" for each in target.arg_names])
        elif type(target) is FunctionType:
            signature = inspect.signature(target)
            renamed = [p.replace(name=f"{p.name}_v2") for p in signature.parameters.values()]
            fault.setitem(vars(target), "__signature__", signature.replace(parameters=renamed))
        else:  # A module through which the host reaches SDPA: it no longer leads there.
            fault.setattr(module, name, contextlib)


def rename_module(fault, module, found):
    name, module_file = module.__name__, installed.module_file
    fault.delitem(sys.modules, name)
    for site in (site for site in subjects.SITES if name in site.modules):
        # A further module that some test has imported would rightly keep the site on.
        for further in [m for m in sys.modules if re.fullmatch(site.further_modules, m)]:
            fault.delitem(sys.modules, further)
    fault.setattr(installed, "module_file", lambda m: None if m == name else module_file(m))


@every_patch
@pytest.mark.parametrize("change", [rename, resign, rename_module])
def test_a_site_that_has_moved(patch, change, monkeypatch):
    taken = TakenCall.of(patch)
    for site in subjects.hosts_sites(patch):
        module, found = sys.modules[subjects.leaf(site)], targets(site)
        objects = subjects.host_objects()
        with monkeypatch.context() as fault:
            change(fault, module, found)
            with alone(patch, "torch.sdpa") as boost:
                assert sites(patch)[site.name] == "unsupported"
                fault.undo()  # The workloads know only the real names.
                prefix = f"{module.__name__}:"
                assert [p for p in subjects.replaced(objects) if p.startswith(prefix)] == []
                assert site.name != taken.site or taken.gives_stock()
        assert [RISK in warning for warning in boost.warnings] == [True] * patch.mends_output


@pytest.mark.parametrize("patch", REPAIRS, ids=subjects.name_of)
@pytest.mark.parametrize("fault", ["moved", "failed"])
@pytest.mark.parametrize("needed", [True, False])
def test_a_missed_repair_warns_once_the_card_is_known(patch, fault, needed, monkeypatch):
    site, gate = registry.sites_of(patch)[0], patch.implementations[0].gate
    if fault == "moved":
        rename(monkeypatch, sys.modules[subjects.leaf(site)], targets(site))
    else:
        break_installers(monkeypatch, patch)
    cards = ["gfx1036", min(gate) if needed else subjects.ARCH]
    with (
        rocm_torch(*cards, started=False) as machine,
        alone(patch, arch=None, enable=None) as boost,
    ):
        assert (boost.warnings, machine.started) == ([], False)
        machine.start()
        assert len(boost.warnings) == (needed or fault == "failed")
        assert any(patch.name in w and RISK in w for w in boost.warnings) == needed
