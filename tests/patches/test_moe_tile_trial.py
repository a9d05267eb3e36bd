"""Trials of `moe-tile`: real kernels on real and seeded inputs, and times that the test sets."""

import contextlib
import tempfile
from unittest import mock

import pytest
import torch

from rocm_boost.tuning import conditions, sizes, store, timer
from rocm_boost.tuning.results import STOCK
from tests.rig import moe
from tests.rig.boost import boosted
from tests.rig.launches import assert_close
from tests.rig.moe import NAME, fused_moe
from tests.rig.stand_in_gpu import stand_in_gpu

pytestmark = pytest.mark.slow

TUNED = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 16, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 1}


@pytest.fixture(autouse=True)
def own_lock(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(conditions, "_lock_folders", list)


def output_of(launch):
    return launch.get("c_ptr", launch.get("C"))


@contextlib.contextmanager
def racing(seconds, *, execute=False, card="gfx1201"):
    """A launch takes `seconds(tile, rows of output)`. Yields each launch that was executed."""
    elapsed, executed, written = [0.0], [], {}

    def run(_, launch, really):
        output, tile = output_of(launch), moe.tile_of(launch)
        elapsed[0] += seconds(tile, len(output))
        # The interpreter is slow, so a launch that a race repeats is only executed once.
        key = (tile, id(launch.get("a_ptr", launch.get("A"))))
        if not execute:
            output.fill_(1)
        elif key in written:
            output.copy_(written[key])
        else:
            really()
            executed.append(launch)
            written[key] = output.clone()

    with (
        moe.running(run),
        mock.patch.multiple(timer, clock=lambda: elapsed[0]),
        stand_in_gpu(card),
        mock.patch.multiple(sizes, MIN_FLOPS=1, MIN_BYTES=1),
        boosted() as boost,
    ):
        yield executed
        assert boost.warnings == []


def result():
    (found,) = store.current().all().values()
    return found


JOBS = {
    **{
        name: lambda scheme=scheme: moe.experts(tokens=3, experts=8, **scheme)
        for name, scheme in moe.SCHEMES.items()
    },
    "down": lambda: moe.experts(tokens=3, down=True, hidden=32, width=32),
    "dense": lambda: moe.dense(m=3),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_winner_is_checked_across_its_class_on_tensors_of_its_own(name):
    job = JOBS[name]()
    stock = moe.dry_tile(job.run)
    with racing(lambda tile, _: 8e-3 if tile == stock else 4e-3, execute=True) as executed:
        output, found = job.run(), result()
        assert moe.dry_tile(job.run) != stock
    assert_close(output, job.reference())
    assert (found.choice.patch, list(found.dropped), len(found.timings)) == (NAME, [], 3)
    assert {len(output_of(launch)) for launch in executed} == {1, 3, 32 if name == "dense" else 8}
    for launch in executed:
        assert output_of(launch).data_ptr() != output.data_ptr()
        assert output_of(launch).abs().amax(-1).all(), "a seeded row went to no expert"


@pytest.mark.parametrize(("speed", "wins"), [(1.03, False), (1.5, True)])
@pytest.mark.parametrize("kind", ["experts", "dense"])
def test_a_tile_must_beat_vllms_config_file(kind, speed, wins, monkeypatch):
    monkeypatch.setattr(fused_moe, "get_moe_configs", lambda *_: {1: TUNED})
    monkeypatch.setattr(moe.fp8_utils, "get_w8a8_block_fp8_configs", lambda *_: {1: TUNED})
    job = moe.experts(tokens=3) if kind == "experts" else moe.dense(m=3)
    tuned = moe.tile_of(TUNED)
    with racing(lambda tile, _: 1e-2 if tile == tuned else 1e-2 / speed):
        job.run()
        assert (moe.dry_tile(job.run) != tuned) == wins
        assert result().ms(STOCK) == pytest.approx(10)
        assert "against a config file" in result().key.shape


@pytest.mark.parametrize("kind", ["experts", "dense"])
def test_at_the_edge_of_its_class_a_winner_meets_that_sizes_own_config(kind, monkeypatch):
    table = {1: TUNED, 8: TUNED | {"BLOCK_SIZE_K": 16}}
    monkeypatch.setattr(fused_moe, "get_moe_configs", lambda *_: table)
    monkeypatch.setattr(moe.fp8_utils, "get_w8a8_block_fp8_configs", lambda *_: table)
    job = moe.experts(tokens=3) if kind == "experts" else moe.dense(m=3)
    slow, quick = map(moe.tile_of, table.values())
    with racing(lambda tile, _: {slow: 2e-2, quick: 5e-3}.get(tile, 1e-2)):
        job.run()
        assert (result().choice.patch, [size for _, size in result().largest]) == (NAME, [3])


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*moe.SCHEMES, "dense"])
@pytest.mark.parametrize("tokens", [1, 300])
def test_a_real_trial_in_a_warm_up_and_then_a_graph(name, tokens):
    layer = {"experts": 32, "top_k": 8, "hidden": 2048, "width": 768}
    if name == "dense":
        job = moe.dense("cuda", m=tokens, n=4096, k=2048)
    else:
        job = moe.experts("cuda", tokens=tokens, **layer, **moe.SCHEMES[name])
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    for enable in (None, NAME):  # The second puts our tile into the graph, whoever has won.
        with boosted(arch="gfx1201", enable=enable) as boost, conditions.warm_up_for_graph():
            with torch.cuda.stream(stream):
                job.run()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                output = job.run()
            assert enable is None or boost.calls(NAME) == 2
            found = result()
        assert [line for line in boost.warnings if not line.startswith("spent")] == []
        output.fill_(torch.nan)
        graph.replay()
        assert_close(output, job.reference())
    assert (found.key.replayed, bool(found.ms(STOCK)), list(found.dropped)) == (True, True, [])
