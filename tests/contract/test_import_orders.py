"""The `.pth` file alone patches every site, whatever comes first and whichever wrapt is there."""

import subprocess
import sys

import pytest

from tests.contract import subjects
from tests.contract.checks import assert_boosted

pytestmark = pytest.mark.slow

# Each process costs every host's import, so it tries a release of wrapt as well.
WRAPT = {"leaf-first": None, "torch-first": "1.14.1", "variables-between": "1.17.3"}


@pytest.fixture(scope="module", params=list(WRAPT))
def seen(request, run_child, on_rocm, tmp_path_factory):
    scenario = request.param
    env = {} if scenario == "variables-between" else dict(on_rocm)
    if version := WRAPT[scenario]:
        env["PYTHONPATH"] = target = tmp_path_factory.mktemp("wrapt")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*pip, "--target", target, f"wrapt=={version}"], check=True)
    seen = run_child(scenario, env)
    assert seen["had_torch"] == (scenario == "torch-first")
    assert seen["wrapt"] == version if version else not seen["wrapt"].startswith("1.")
    return seen


def test_every_site_is_patched_when_its_import_returns(seen):
    assert {site.name: seen["sites"].get(site.name) for site in subjects.SITES} == {
        site.name: "on" for site in subjects.SITES
    } | {"torch.conv3d": None}  # It waits until a patch could apply, and on this card none does.


@pytest.mark.parametrize("patch", subjects.ENABLEABLE, ids=subjects.name_of)
def test_it_runs_and_matches_the_reference(seen, patch):
    assert_boosted(patch, seen["patches"][patch.name])


def test_undo_reaches_the_modules_that_imported_a_wrapper_by_name(seen):
    names = [place.partition(":")[2] for place in seen["undone"]["before"]]
    assert names.count("update_environment_variables") > 1
    assert seen["undone"]["after"] == []


def test_it_is_silent(seen):
    assert seen["stdout"] == ""
    assert "rocm-boost:" not in seen["stderr"]
