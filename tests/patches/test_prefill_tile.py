"""What `prefill-tile` does to each host's launch."""

import sys
import types

import pytest
import torch

from rocm_boost.hardware.architectures import FAMILIES, RDNA3_PLUS
from tests.rig import launches as hosts
from tests.rig.boost import boosted
from tests.rig.launches import ENCODER, TEXT, VISION
from tests.rig.rocm_torch import rocm_torch

NAME = "prefill-tile"
PACKED = {"lengths": [200, 70], "heads": 2, "head_dim": 64}
PAGED = PACKED | {"contexts": [0, 40], "kv_heads": 1}


def narrowing():
    """What the shipped rule should change in this release's encoder launch."""
    return {} if hosts.since("vllm", "0.31") else {"BLOCK_N": 32}


def test_vllm_encoder_gets_a_narrow_tile_and_nothing_else():
    job = hosts.build(ENCODER, **PACKED)
    with boosted(arch="gfx1150") as boost:
        assert hosts.changes(ENCODER, job.run) == narrowing()
        assert boost.calls(NAME) == len(narrowing())
        assert hosts.site_state(NAME, ENCODER) == ("on" if narrowing() else "trial")
        assert boost.warnings == []


def test_vllm_narrow_tile_is_predicted_before_any_launch():
    hosts.module(ENCODER), hosts.module(TEXT)
    with boosted(arch="gfx1200"):
        assert hosts.site_state(NAME, ENCODER) == ("on" if narrowing() else "trial")
        is_the_default = hosts.since("vllm", "0.26")
        assert hosts.site_state(NAME, TEXT) == ("trial" if is_the_default else "off")


@pytest.fixture
def wide_tile(monkeypatch):
    """The launch that the shipped rule was timed against, in any release."""
    host = hosts.module(ENCODER)
    monkeypatch.setattr(host, "_prefer_narrow_kv_tile", lambda: False, raising=False)


@pytest.mark.slow
@pytest.mark.usefixtures("wide_tile")
def test_vllm_gate_is_rdna_3_and_later():
    job = hosts.build(ENCODER, **PACKED)
    taken = set()
    for arch in FAMILIES:
        with boosted(arch=arch):
            if hosts.dry_run(ENCODER, job.run)["BLOCK_N"] == 32:
                taken.add(arch)
    assert taken == RDNA3_PLUS


@pytest.mark.usefixtures("wide_tile")
def test_vllm_gate_follows_the_tensors_device():
    job = hosts.build(ENCODER, **PACKED)
    settings = {"disable": "trial", "set": f"{NAME}.block_n=16"}
    with rocm_torch("gfx1036", "gfx1201") as machine, boosted(**settings):
        for index, narrowed in ((1, True), (0, False), (1, True)):
            machine.tensors_on = index
            assert (hosts.dry_run(ENCODER, job.run)["BLOCK_N"] == 16) == narrowed


def test_vllm_kill_switch_beats_enable():
    job = hosts.build(ENCODER, **PACKED)
    with boosted(arch="gfx1150", enable=NAME, disable=NAME, set=f"{NAME}.block_n=16"):
        assert hosts.changes(ENCODER, job.run) == {}


@pytest.mark.usefixtures("wide_tile")
def test_vllm_tile_is_never_widened():
    job = hosts.build(ENCODER, **PACKED)
    with boosted(arch="gfx1150", set=f"{NAME}.block_n=128") as boost:
        assert hosts.changes(ENCODER, job.run) == {}
        assert (boost.calls(NAME), boost.warnings) == (0, [])


def test_vllm_float32_stays_stock_and_does_not_pass_for_a_narrow_tile():
    job = hosts.build(ENCODER, dtype="float32", **PACKED)
    with boosted(arch="gfx1150", enable=NAME, set=f"{NAME}.block_n=16"):
        assert hosts.changes(ENCODER, job.run) == {}
        assert hosts.site_state(NAME, ENCODER) == "on"


def test_vllm_invalid_tile_gives_one_warning_and_the_stock_launch():
    job = hosts.build(ENCODER, **PACKED)
    with boosted(arch="gfx1150", set=f"{NAME}.block_n=24") as boost:
        assert hosts.dry_run(ENCODER, job.run)["BLOCK_N"] == (128 if narrowing() else 32)
        (warning,) = boost.warnings
        assert "power of two" in warning


@pytest.mark.parametrize(("workload", "shape"), [(ENCODER, PACKED), (TEXT, PAGED)], ids=["a", "b"])
def test_vllm_launcher_imported_by_name_before_activation(workload, shape, monkeypatch):
    args, kwargs = hosts.arguments(workload, hosts.build(workload, **shape))
    importer = types.ModuleType("a_backend")
    stock = importer.context_attention_fwd = hosts.module(workload).context_attention_fwd
    monkeypatch.setitem(sys.modules, importer.__name__, importer)
    with boosted(arch="gfx1150", enable=NAME, set=f"{NAME}.block_n=16"):
        launch = hosts.dry_run(workload, lambda: importer.context_attention_fwd(*args, **kwargs))
        assert launch["BLOCK_N"] == 16
    assert importer.context_attention_fwd is stock


def test_vllm_text_prefill_needs_enable_and_then_gets_the_newest_releases_tile():
    job = hosts.build(TEXT, **PAGED)
    with boosted(arch="gfx1150"):
        assert hosts.changes(TEXT, job.run) == {}
    with boosted(arch="gfx1150", enable=NAME):
        tile = {"BLOCK_M": 64, "BLOCK_N": 32, "BLOCK_SIZE": 16, "grid": (2, 2, 4)}
        assert hosts.changes(TEXT, job.run) == ({} if hosts.since("vllm", "0.35") else tile)


def test_vllm_text_prefill_tells_a_speculative_batch_from_a_prefill_of_the_same_shapes():
    jobs = [
        hosts.build(TEXT, **PAGED | {"lengths": lengths, "contexts": [128 - n for n in lengths]})
        for lengths in ([97] + [1] * 31, [4] * 32)
    ]
    with boosted(arch="gfx1150", enable=NAME, set=f"{NAME}.block_n=16"):
        assert [hosts.dry_run(TEXT, job.run)["BLOCK_N"] == 16 for job in jobs] == [True, False]


def test_vllm_text_prefill_leaves_fp8_and_batch_invariant_mode_alone(monkeypatch):
    job = hosts.build(TEXT, **PAGED)
    given = hosts.arguments(TEXT, job).kwargs
    caches = {name: given[name].to(torch.uint8) for name in ("k_cache", "v_cache")}
    settings = {"arch": "gfx1150", "enable": NAME, "set": f"{NAME}.block_n=16"}
    with boosted(**settings):
        assert hosts.dry_run(TEXT, job.run)["BLOCK_N"] == 16
        for others in ({"kv_cache_dtype": "fp8", **caches}, {"fp8_out_scale": 0.5}):
            assert hosts.dry_run(TEXT, hosts.varied(TEXT, job, **others))["BLOCK_N"] != 16
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with boosted(**settings):
        assert hosts.changes(TEXT, job.run) == {}


def test_sglang_needs_enable_and_causal_stays_stock():
    plain, causal = (hosts.build(VISION, **PACKED, causal=causal) for causal in (False, True))
    with boosted(arch="gfx1150"):
        assert hosts.changes(VISION, plain.run) == {}
        assert hosts.site_state(NAME, VISION) == "trial"
    with boosted(arch="gfx1150", enable=NAME, set=f"{NAME}.block_n=32") as boost:
        assert hosts.dry_run(VISION, plain.run)["BLOCK_N"] == 32
        assert hosts.changes(VISION, causal.run) == {}
        assert boost.calls(NAME) == 1
    with boosted(arch="gfx1150", enable=NAME):
        assert hosts.changes(VISION, plain.run) == {"BLOCK_N": 32}
