"""With no home folder, or one that cannot be written, everything but storing works."""

import pwd

import pytest

import rocm_boost
from tests.contract import subjects
from tests.contract.checks import TOLERANCE
from tests.rig.boost import BY_NAME, boosted
from tests.rig.rocm_torch import rocm_torch


@pytest.fixture(params=["none", "unwritable"])
def homeless(request, monkeypatch, tmp_path):
    monkeypatch.setenv("ROCM_BOOST_HOME", "")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    if request.param == "none":  # As in a container that runs under a user with no entry.
        monkeypatch.delenv("HOME", raising=False)
        monkeypatch.setattr(pwd, "getpwuid", lambda uid: {}[uid])
    else:  # Under a file, which stops root too.
        (tmp_path / "file").touch()
        monkeypatch.setenv("HOME", str(tmp_path / "file" / "home"))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    yield
    assert list((tmp_path / "work").iterdir()) == [], "a folder named ~ is no home"


@pytest.fixture(scope="module")
def job():
    return subjects.build(BY_NAME["kv-layout"].examples[0])


def test_a_shipped_rule_runs_and_status_answers_in_silence(job, homeless):
    with rocm_torch("gfx1151"), boosted(set=subjects.NO_LIMITS, disable="trial") as boost:
        assert subjects.error_of(job.run(), job.reference()) < TOLERANCE
        states = {patch["name"]: patch["state"] for patch in rocm_boost.status()["patches"]}
    assert (boost.calls("kv-layout"), states["kv-layout"], boost.warnings) == (1, "on", [])
