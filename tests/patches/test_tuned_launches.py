"""Where vLLM tunes a launch itself, the tile patches race it, and it is the incumbent."""

import contextlib
import tempfile
from unittest import mock

import pytest

import rocm_boost
from rocm_boost.tuning import store, timer
from rocm_boost.tuning.results import STOCK
from tests.rig import launches as hosts
from tests.rig.boost import BY_NAME, boosted
from tests.rig.installation import site
from tests.rig.launches import ENCODER, TEXT, UNIFIED, W4A16
from tests.rig.stand_in_gpu import stand_in_gpu

HEADS = {"heads": 4, "head_dim": 64}
PAGED = {"lengths": [70], "contexts": [0], "kv_heads": 1, **HEADS}
LAYER = {"n": 64, "k": 128, "group_size": 128}
TUNED = {
    ENCODER: ("prefill-tile", "gfx1150", {"lengths": [70], **HEADS}),
    TEXT: ("prefill-tile", "gfx1150", PAGED),
    UNIFIED: ("unified-tile", "gfx1201", PAGED),
    W4A16: ("w4a16-tile", "gfx1151", {"m": 130, **LAYER}),
}
# In both of the last two, vLLM's own tile is on our list.
OTHER_TILES = {ENCODER: 1, TEXT: 1, UNIFIED: 4, W4A16: 4}


@pytest.fixture(autouse=True)
def vllms_tables(monkeypatch, tmp_path):
    monkeypatch.setattr(hosts.module(UNIFIED), "is_gfx1201", True)
    monkeypatch.setattr(hosts.module(W4A16), "_on_gfx1151", lambda: True)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # Keeps the card's lock to this test.


def tile_of(launch):
    names = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "BLOCK_SIZE", "TILE_SIZE", "num_warps")
    options = (launch.get("num_stages", 2), launch.get("waves_per_eu", 0))
    return (*map(launch.get, names), *options)


@contextlib.contextmanager
def racing(workload, seconds):
    """A launch takes `seconds(tile)`. `test_tiles_are_right.py` covers what it computes."""
    name, card, _ = TUNED[workload]
    kernel, elapsed = hosts.kernel(workload), [0.0]
    output = next(each for each in ("Out", "output_ptr", "c_ptr") if each in kernel.arg_names)

    def run(*args, **kwargs):
        launch = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        launch[output].fill_(1)
        elapsed[0] += seconds(tile_of(launch))

    others = ",".join(BY_NAME.keys() - {name})
    with (
        mock.patch.object(kernel, "run", run),
        mock.patch.multiple(timer, clock=lambda: elapsed[0]),
        stand_in_gpu(card),
        boosted(disable=others) as boost,
    ):
        yield
        assert boost.warnings == []


@pytest.mark.parametrize("workload", TUNED)
@pytest.mark.parametrize(("speed", "wins"), [(1.03, False), (1.5, True)])
def test_a_tile_must_beat_the_tuned_launch(workload, speed, wins):
    name, _, shape = TUNED[workload]
    job = hosts.build(workload, **shape)
    tuned = tile_of(hosts.dry_run(workload, job.run))
    with racing(workload, lambda tile: 1e-2 if tile == tuned else 1e-2 / speed):
        job.run()
        (result,) = store.current().all().values()
        assert (tile_of(hosts.dry_run(workload, job.run)) != tuned) == wins
        found = site(rocm_boost.status(), name, hosts.SITES[workload].name)
    ours = [timing.ms for timing in result.timings if timing.candidate != STOCK]
    assert ours == pytest.approx([10 / speed] * OTHER_TILES[workload], rel=1e-3)
    assert (result.within_rule, result.is_open) == (False, False)
    assert (found["state"], "measured here" in found["reason"]) == ("on" if wins else "off", True)


def test_a_win_over_one_tile_of_vllms_table_does_not_hold_against_the_next():
    jobs = [hosts.build(W4A16, m=m, **LAYER) for m in (1024, 1025)]  # One class of sizes.
    slow, quick = (tile_of(hosts.dry_run(W4A16, job.run)) for job in jobs)
    with racing(W4A16, lambda tile: {slow: 2e-2, quick: 5e-3}.get(tile, 1e-2)):
        for job in jobs:
            job.run()
        first, second = (tile_of(hosts.dry_run(W4A16, job.run)) for job in jobs)
    assert (first != slow, second) == (True, quick)


def test_a_tile_that_the_user_set_needs_no_trial_on_a_card_with_a_rule():
    job = hosts.build(ENCODER, **TUNED[ENCODER][2])
    with boosted(arch="gfx1150", set="prefill-tile.block_n=16"):
        assert hosts.changes(ENCODER, job.run) == {"BLOCK_N": 16}
        assert hosts.site_state("prefill-tile", ENCODER) == "on"
