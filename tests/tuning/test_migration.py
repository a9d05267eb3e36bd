"""What an earlier release or an earlier stack stored is kept, and costs a program nothing."""

import dataclasses
import json

import pytest

from rocm_boost.tuning import files, formats, store
from tests.rig.boost import boosted
from tests.tuning.test_formats import FORMAT_1, as_format_1

OTHER_STACKS = formats.loads(FORMAT_1.read_bytes())


def save_as_format_1(home, results):
    path = home / "results.json"
    path.write_text(json.dumps(as_format_1(results)))
    return path


@pytest.fixture
def winner(scripted, tmp_path_factory):
    """A result for the stand-in card, from a store elsewhere."""
    scripted.seconds["kernel"], elsewhere = 5e-3, tmp_path_factory.mktemp("elsewhere")
    with boosted(home=str(elsewhere)):
        scripted.call()
    (result,) = store.Store(elsewhere).load().values()
    return result


def test_a_format_1_winner_applies_at_once_and_is_confirmed_once(scripted, boost_home, winner):
    path = save_as_format_1(boost_home, [*OTHER_STACKS, winner])
    before = path.read_bytes()
    for disable, has_trial in (("trial", False), ("", True), ("", False)):
        with boosted(disable=disable) as boost:
            scripted.assert_right(scripted.call())
        assert (scripted.ran != ["kernel"], boost.warnings) == (has_trial, [])
    assert path.read_bytes() == before
    *others, confirmed = scripted.stored()
    assert (others, confirmed.choice, confirmed.is_open) == (OTHER_STACKS, winner.choice, False)


def test_a_format_1_winner_applies_where_nothing_can_be_written(scripted, boost_home, winner):
    save_as_format_1(boost_home, [winner])
    (boost_home / "results").touch()
    with boosted(disable="trial"):
        scripted.call()
    assert scripted.ran == ["kernel"]


def test_what_an_earlier_release_adds_later_is_picked_up(scripted, boost_home, winner):
    for results, way in ((OTHER_STACKS, []), ([*OTHER_STACKS, winner], ["kernel"])):
        save_as_format_1(boost_home, results)
        with boosted(disable="trial"):
            scripted.call()
        assert [each for each in scripted.ran if each != "stock"] == way


def test_a_corrupt_format_1_file_is_named_and_stops_no_new_result(scripted, boost_home):
    path = boost_home / "results.json"
    path.write_text('{"format": 1, "resu')
    scripted.seconds["kernel"] = 5e-3
    for _ in range(2):
        with boosted() as boost:
            scripted.call()
        (warning,) = boost.warnings
        assert f"{path}: it is not JSON" in warning
    assert (scripted.ran, path.read_text()) == (["kernel"], '{"format": 1, "resu')


@pytest.mark.parametrize("version", [1, 2])
def test_4000_stale_results_are_kept_and_never_read_again(
    scripted, boost_home, monkeypatch, version
):
    sample = OTHER_STACKS[0]
    stacks = [dataclasses.replace(sample.key.stack, torch=f"2.{minor}") for minor in range(8)]
    keys = [sample.key._replace(stack=s, size=str(size)) for s in stacks for size in range(500)]
    stale = [dataclasses.replace(sample, key=key) for key in keys]
    if version == 1:
        save_as_format_1(boost_home, stale)
        with boosted(disable="trial"):
            scripted.call()
    else:
        store.Store(boost_home).update(stale)
    read, read_bytes = [], files.read_bytes
    monkeypatch.setattr(files, "read_bytes", lambda p: read.append(read_bytes(p)) or read[-1])
    with boosted():
        scripted.call()
    assert 0 < sum(map(len, read)) < 20_000
    assert len(scripted.stored()) == 4001


def test_format_1_is_copied_again_if_the_copy_is_deleted(scripted, boost_home, winner):
    save_as_format_1(boost_home, [winner])
    for _ in range(2):
        with boosted(disable="trial"):
            scripted.call()
        assert scripted.ran == ["kernel"]
        store.Store(boost_home).file_of(winner.key.stack).unlink()
