"""Beside other patchers and import hooks, whichever comes first."""

import functools
import itertools
import sys
import sysconfig

import pytest
import torch
import wrapt
from opentelemetry.instrumentation.instrumentor import BaseInstrumentor
from opentelemetry.instrumentation.utils import unwrap

import rocm_boost
from tests import rig
from tests.contract import subjects
from tests.contract.checks import TOLERANCE
from tests.rig.boost import BY_NAME, boosted
from tests.rig.minimal_hosts import LEAF

HOST, TARGET = "sglang.multimodal_gen.runtime.layers.linear", "apply_unquantized_linear"


class Telemetry(BaseInstrumentor):
    def instrumentation_dependencies(self):
        return ["sglang"]

    def _instrument(self, calls):
        def trace(wrapped, instance, args, kwargs):
            calls.append(args)
            return wrapped(*args, **kwargs)

        wrapt.wrap_function_wrapper(HOST, TARGET, trace)

    def _uninstrument(self):
        unwrap(sys.modules[HOST], TARGET)


class Decorator:
    def instrument(self, calls):
        stock = getattr(sys.modules[HOST], TARGET)

        @functools.wraps(stock)
        def traced(*args, **kwargs):
            calls.append(args)
            return stock(*args, **kwargs)

        setattr(sys.modules[HOST], TARGET, traced)

    def uninstrument(self):
        setattr(sys.modules[HOST], TARGET, getattr(sys.modules[HOST], TARGET).__wrapped__)


@pytest.fixture
def job(monkeypatch):
    job = subjects.build(BY_NAME["gemm"].examples[0])
    monkeypatch.setattr(sys.modules[HOST], TARGET, getattr(sys.modules[HOST], TARGET))
    return job


def gemm():
    return boosted(arch=subjects.ARCH, enable="gemm")


@pytest.mark.parametrize(
    ("neighbour", "first_in", "first_out"),
    [
        *((Telemetry, *order) for order in itertools.product(["theirs", "ours"], repeat=2)),
        (Decorator, "ours", "theirs"),
    ],
)
def test_both_see_every_call_and_each_leaves_alone(job, neighbour, first_in, first_out):
    stock, theirs, calls = getattr(sys.modules[HOST], TARGET), neighbour(), []
    if first_in == "theirs":
        theirs.instrument(calls=calls)
    with gemm() as boost:
        if first_in == "ours":
            theirs.instrument(calls=calls)
        assert subjects.error_of(job.run(), job.reference()) < TOLERANCE
        assert (boost.calls("gemm"), len(calls)) == (1, 1)
        if first_out == "theirs":
            theirs.uninstrument()
            job.run()
            assert (boost.calls("gemm"), len(calls)) == (2, 1)
    if first_out == "ours":
        job.run()
        assert (boost.calls("gemm"), len(calls)) == (1, 2)
        theirs.uninstrument()
    assert getattr(sys.modules[HOST], TARGET) is stock


def test_a_decorator_that_came_first_keeps_every_call(job):
    stock_output, calls = job.run(), []
    Decorator().instrument(calls)
    with gemm() as boost:
        assert torch.equal(job.run(), stock_output)
    assert (boost.calls("gemm"), len(calls), boost.warnings) == (0, 1, [])


def test_under_a_decorator_that_outlasts_us_ours_idles_until_it_can_be_removed(job):
    stock, stock_output, calls = getattr(sys.modules[HOST], TARGET), job.run(), []
    with gemm() as boost:
        Decorator().instrument(calls)
        job.run()
    assert torch.equal(job.run(), stock_output)
    assert (boost.calls("gemm"), len(calls)) == (1, 2)
    Decorator().uninstrument()
    with gemm():
        pass
    assert getattr(sys.modules[HOST], TARGET) is stock


def test_under_an_opaque_wrapper_ours_idles_and_is_not_doubled(job):
    host, stock_output = sys.modules[HOST], job.run()
    stock = getattr(host, TARGET)
    with gemm() as boost:
        ours = getattr(host, TARGET)
        setattr(host, TARGET, theirs := functools.partial(ours))
    assert torch.equal(job.run(), stock_output)
    assert boost.calls("gemm") == 0
    with gemm() as boost:
        job.run()
        assert (boost.calls("gemm"), getattr(host, TARGET)) == (1, theirs)
        setattr(host, TARGET, ours)
    assert getattr(host, TARGET) is stock


def test_a_function_that_the_program_put_there_is_its_choice(job):
    setattr(sys.modules[HOST], TARGET, lambda x, weight, bias=None: "theirs")
    with gemm() as boost:
        assert job.run() == "theirs"
        (entry,) = (patch for patch in rocm_boost.status()["patches"] if patch["name"] == "gemm")
    assert (entry["state"], boost.warnings) == ("unsupported", [])


@pytest.mark.parametrize("order", [("coverage", "ours"), ("ours", "coverage")])
@pytest.mark.slow
def test_beside_coverages_pth(minimal, order):
    site = sysconfig.get_path("purelib")
    minimal.write({"rc": "[run]\nsource_pkgs = vllm\ndata_file = data"})
    program = f"""
        import glob, os, site
        sys.path += {[site, str(rig.ROOT)]}
        files = {{"ours": "rocm_boost.pth", "coverage": "*coverage.pth"}}
        for name in {order}:
            (file,) = glob.glob(os.path.join({site!r}, files[name]))
            exec(next(line for line in open(file) if line.startswith("import")))
        import {LEAF} as host, coverage
        patched, measuring = is_patched(), coverage.Coverage.current()
        measuring.stop()
        say([patched, sorted(measuring.get_data().lines(host.__file__))])
    """
    env = {"COVERAGE_PROCESS_START": minimal.folder / "rc"}
    assert minimal.run(program, options=["-S"], env=env) == [True, [1, 3, 4]]


@pytest.mark.parametrize("first", ["pytest", "ours"])
@pytest.mark.parametrize("rewritten", [LEAF, "vllm.other"])
@pytest.mark.slow
def test_beside_pytests_rewriter(minimal, first, rewritten):
    """A module that pytest answers for is patched at the host's next import that we see."""
    test = f"""
        import pytest, sys, checks
        pytest.register_assert_rewrite({rewritten!r})
        if {first == "ours"}:
            sys.meta_path.sort(key=lambda finder: "boost._hook" not in repr(finder))
        import {LEAF} as host
        if {first == "pytest" and rewritten == LEAF}:
            import vllm.utils.mem_utils

        def test():
            assert checks.is_patched()
            assert ("@pytest_ar" in vars(host)) == {rewritten == LEAF}
            assert "rocm_boost" not in repr(host.__loader__)
    """
    minimal.write({"test_it.py": test, "pytest.ini": ""})
    done = minimal.start("-m", "pytest", "test_it.py", env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert "1 passed" in done.stdout
