"""The built package, and other Pythons that have it installed."""

import shutil
import sys

import pytest

from tests import rig
from tests.rig import pythons
from tests.rig.minimal_hosts import MinimalHosts
from tests.rig.venvs import Venv, call


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A copy of the working tree: a build writes into its source folder."""
    copy = tmp_path_factory.mktemp("source") / "a folder with spaces"
    unwanted = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "venv")
    shutil.copytree(rig.ROOT, copy, ignore=unwanted)
    return copy


@pytest.fixture(scope="session")
def dist(source, tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    call(*pythons.UV, "build", "--python", sys.executable, "--out-dir", folder, source)
    return {"sdist": next(folder.glob("*.tar.gz")), "wheel": next(folder.glob("*.whl"))}


@pytest.fixture(scope="session", params=["oldest", "this", "newest"])
def any_python(request, tmp_path_factory):
    """A Python with the package installed. The oldest also has the oldest wrapt that we allow."""
    if request.param == "this":
        return sys.executable
    venv = Venv(tmp_path_factory.mktemp("venv"), pythons.oldest_and_newest()[request.param])
    wrapt = ["wrapt==1.14.0"] * (request.param == "oldest")
    venv.uv("install", request.getfixturevalue("dist")["wheel"], *wrapt)
    return venv.python


@pytest.fixture
def minimal(tmp_path):
    return MinimalHosts(tmp_path)


@pytest.fixture
def minimal_on_any_python(tmp_path, any_python):
    return MinimalHosts(tmp_path, any_python)
