"""Every patch of calls or of a variable, from `activate()` after the imports to its kill switch."""

import collections

import pytest

from tests.contract import subjects
from tests.contract.checks import assert_boosted, assert_stock

pytestmark = pytest.mark.slow

every_patch = pytest.mark.parametrize("patch", subjects.ENABLEABLE, ids=subjects.name_of)


@pytest.fixture(scope="module")
def life(run_child):
    return run_child("life")


@pytest.fixture
def seen(life, patch):
    return life["patches"][patch.name]


def test_without_rocm_nothing_changes_with_every_host_in_use(life):
    inert = life["inert"]
    assert not [name for name in inert["modules"] if name.startswith("wrapt")]
    assert (inert["sites"], inert["marked"]) == ([], [])
    for stock in life["stock"].values():
        assert_stock(stock, stock)


@every_patch
def test_it_runs_and_matches_the_reference(patch, seen):
    assert_boosted(patch, seen["activated"])
    assert seen["status"]["state"] == "on"
    calls = sum(example["calls"] for example in seen["activated"]["examples"].values())
    assert seen["status"]["calls"] >= calls


@every_patch
def test_applying_twice_changes_nothing(patch, seen):
    assert seen["replaced_again"] == []


@every_patch
def test_undo_restores_the_very_same_objects(patch, seen):
    patched = {place.partition(":")[0] for place in seen["replaced"]}
    assert all(patched.intersection(site.modules) for site in subjects.hosts_sites(patch))
    assert seen["left_by_undo"] == []
    assert seen["undone"]["variable"] is None


@every_patch
def test_it_comes_back_after_undo_as_one_layer(patch, seen):
    assert_boosted(patch, seen["reactivated"])
    for title, example in seen["reactivated"]["examples"].items():
        assert example == seen["activated"]["examples"][title]


@every_patch
def test_its_kill_switch_beats_enable_and_gives_the_stock_bits(life, patch, seen):
    assert_stock(seen["killed"], life["stock"][patch.name])
    assert seen["killed_status"]["state"] == "disabled"


def test_disable_all_leaves_only_what_passes_it_on_to_workers(life):
    for seen in life["patches"].values():
        names = {place.partition(":")[2] for place in seen["left_by_all"]}
        assert names <= {"get_env_vars_to_copy", "update_environment_variables"}
    assert life["variables_left"] == []


@every_patch
def test_info_says_once_that_it_took_effect(patch, seen):
    (line,) = (line for line in seen["log"] if "took effect" in line)
    assert line.startswith(f"rocm-boost: {patch.name}")
    assert not [line for line in seen["log"] if "declined" in line]


@every_patch
def test_debug_gives_each_cause_once(life, patch):
    lines = [line for line in life["declines"] if f" {patch.name} declined" in line]
    assert set(collections.Counter(lines).values()) == {1}


def test_nothing_goes_to_stdout(life):
    assert life["stdout"] == ""
