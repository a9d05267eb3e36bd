"""Gives the pytest process the same machine that `rig.run` gives a child."""

import gc
import sys

import hypothesis
import pytest

from rocm_boost import log, runtime
from rocm_boost.settings import Settings
from rocm_boost.state import process
from tests import rig
from tests.rig import leaks, machine

# Before any test module loads: Triton and the hosts read their variables at import.
machine.enter()

pytest_plugins = ["tests.rig.fixtures", "tests.rig.aiter_fixtures", "tests.rig.install_fixtures"]

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise walk all the hosts' objects.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not rig.has_gpu():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def device():
    return "cuda" if rig.has_gpu() else "cpu"


@pytest.fixture(autouse=True)
def _afresh():
    """No test may depend on which ran before it in this process."""
    # Importing a host beside a stand-in ROCm torch starts the engine, as it should.
    runtime.undo()
    process.settings = Settings()
    process.forget()
    log.set_level("warning")
    with leaks.none_left_behind():
        yield
    # A graph keeps the decisions of the settings that it was traced under.
    dynamo = sys.modules.get("torch._dynamo")
    if dynamo and dynamo.convert_frame.input_codes.seen:
        dynamo.reset()


@pytest.fixture(autouse=True)
def boost_home(_afresh, tmp_path_factory, monkeypatch):
    """A new ROCM_BOOST_HOME for each test. `_afresh` comes first, to outlast `monkeypatch`."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("ROCM_BOOST_HOME", str(home))
    return home
