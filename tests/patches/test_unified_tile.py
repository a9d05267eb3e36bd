"""What `unified-tile` does to vLLM's launch."""

import pytest
import torch

from rocm_boost import registry
from rocm_boost.calls.launch.specs import UnifiedAttentionSpec
from rocm_boost.hardware import devices
from tests.rig import launches as hosts
from tests.rig.boost import BY_NAME, boosted, no_limits
from tests.rig.launches import UNIFIED

NAME = "unified-tile"
QWEN = {"heads": 32, "kv_heads": 8, "head_dim": 128}
ANYWHERE = {"arch": "gfx1150", "enable": NAME, "set": no_limits(NAME)}
SHIPPED = {"BLOCK_M": 64, "TILE_SIZE": 32, "num_warps": 4, "num_stages": 1, "waves_per_eu": 4}


def job_for(*lengths, **shape):
    shape = QWEN | {"contexts": [0] * len(lengths)} | shape
    return hosts.build(UNIFIED, lengths=lengths, **shape)


def is_retiled(call):
    return hosts.dry_run(UNIFIED, call)["BLOCK_M"] > 16


def test_shipped_rule():
    job = job_for(660)
    with boosted(arch="gfx1150") as boost:
        changed = hosts.changes(UNIFIED, job.run)
        assert {"TILE_SIZE": 32} | changed == SHIPPED | {"BLOCK_Q": 16, "grid": (42, 8)}
        assert (boost.calls(NAME), boost.warnings) == (1, [])
        assert hosts.site_state(NAME, UNIFIED) == "on"


@pytest.mark.parametrize(
    ("lengths", "shape", "taken"),
    [
        ([64], {}, False),
        ([65], {}, True),
        ([4095], {}, True),
        ([4096], {}, False),
        ([4000, 200], {}, True),
        ([65], {"heads": 16}, False),
        ([65], {"kv_heads": 4}, False),
        ([65], {"head_dim": 64}, False),
        ([65], {"dtype": "float32"}, False),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "settings", [{"arch": "gfx1150"}, {"arch": "gfx942", "enable": NAME}], ids=str
)
def test_limits_hold_for_the_rule_and_for_enable(lengths, shape, taken, settings):
    job = job_for(*lengths, **shape)
    with boosted(**settings):
        assert is_retiled(job.run) == taken


@pytest.mark.parametrize("arch", ["gfx1151", "gfx1100", "gfx1201", "gfx942"])
def test_other_cards_have_no_rule_and_set_turns_nothing_on(arch):
    job = job_for(70)
    with boosted(arch=arch, set=f"{NAME}.tile=64"):
        assert hosts.changes(UNIFIED, job.run) == {}


@pytest.mark.parametrize(
    ("parameter", "argument", "value"),
    [
        ("block_m", "BLOCK_M", 128),
        ("tile", "TILE_SIZE", 64),
        ("warps", "num_warps", 8),
        ("stages", "num_stages", 2),
        ("waves_per_eu", "waves_per_eu", 2),
        ("waves_per_eu", "waves_per_eu", 0),
    ],
)
def test_a_value_that_the_user_set_is_never_overwritten(parameter, argument, value):
    job = job_for(70)
    with boosted(arch="gfx1150", set=f"{NAME}.{parameter}={value}"):
        for _ in range(2):
            launch = hosts.dry_run(UNIFIED, job.run)
            assert {name: launch.get(name, 0) for name in SHIPPED} == SHIPPED | {argument: value}


@pytest.mark.parametrize("tokens", [1, 4, 16])
def test_a_decode_batch_is_never_taken_for_a_prefill_of_the_same_shapes(tokens):
    count = 1024 // tokens
    sizes = {"heads": 4, "kv_heads": 1, "head_dim": 16}
    decode = job_for(*[tokens] * count, **sizes)
    # The kernel gets the same tensors either way, and only the launcher is told otherwise.
    prefill = hosts.varied(UNIFIED, decode, max_seqlen_q=100)
    with boosted(**ANYWHERE):
        assert [is_retiled(call) for call in (prefill, decode.run, prefill)] == [True, False, True]


def test_a_launcher_that_raises_leaves_no_prefill_behind():
    prefill, decode = job_for(70), job_for(*[1] * 70)
    with boosted(**ANYWHERE):
        with pytest.raises(AssertionError, match="Sinks"):
            hosts.varied(UNIFIED, prefill, sinks=torch.ones(1))()
        assert not is_retiled(decode.run)


def test_a_split_kv_launch_is_left_alone(monkeypatch):
    job = job_for(1, contexts=[40], heads=4, kv_heads=1, head_dim=32)
    scratch = {
        "seq_threshold_3D": 8,
        "num_par_softmax_segments": 4,
        "softmax_segm_output": torch.empty(8, 4, 4, 32),
        "softmax_segm_max": torch.empty(8, 4, 4),
        "softmax_segm_expsum": torch.empty(8, 4, 4),
    }
    # As if vLLM split longer queries too, which it is moving towards.
    monkeypatch.setattr("rocm_boost.hosts.vllm.launchers._LONGEST_DECODE", 0)
    with boosted(**ANYWHERE) as boost:
        assert is_retiled(job.run)
        hosts.assert_close(
            hosts.varied(UNIFIED, job, **scratch, returning="out")(), job.reference()
        )
        assert (boost.calls(NAME), boost.warnings) == (1, [])


def variants(given):
    """Arguments that must keep the stock tile, as far as this release has them."""
    eight_bits = {name: given[name].to(torch.float8_e4m3fn) for name in "kv"}
    window = {"window_size": (20, 0)}
    yield eight_bits
    yield {"output_scale": 0.5}
    yield {"qq_bias": torch.zeros(70, 70)}
    yield window | {"mm_prefix_range": torch.tensor([[[3, 60]]], dtype=torch.int32)}
    if hosts.since("vllm", "0.26"):
        yield {"use_td": True}
        yield window | {"causal": False}
        yield window | {"causal": torch.zeros(1, dtype=torch.int32)}
        yield window | {"rswa_window": 8, "rswa_prefix_lens": torch.ones(1, dtype=torch.int32)}


def test_unusual_launches_do_not_share_the_plain_ones_plan():
    job = job_for(70)
    with boosted(**ANYWHERE) as boost:
        assert is_retiled(job.run)
        assert is_retiled(hosts.varied(UNIFIED, job, window_size=(20, 0)))
        for others in variants(hosts.arguments(UNIFIED, job).kwargs):
            assert not is_retiled(hosts.varied(UNIFIED, job, **others)), list(others)
        assert boost.warnings == []


@pytest.mark.slow
def test_an_image_longer_than_the_window_gives_the_stock_result():
    """vLLM's kernel drops different values there for each height of tile."""
    job = job_for(70, heads=4, kv_heads=1, head_dim=32, window=8)
    image = torch.tensor([[[3, 60]]], dtype=torch.int32)
    call = hosts.varied(UNIFIED, job, mm_prefix_range=image, returning="out")
    stock = call().double()
    with boosted(**ANYWHERE):
        hosts.assert_close(call(), stock)


def test_batch_invariant_mode_is_left_alone(monkeypatch):
    job = job_for(70)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with boosted(**ANYWHERE):
        assert hosts.changes(UNIFIED, job.run) == {}


@pytest.mark.parametrize("arch", ["gfx1100", "gfx1201"])
def test_enable_replaces_the_hosts_own_tuning(arch, monkeypatch):
    job = job_for(70)
    monkeypatch.setattr(hosts.module(UNIFIED), f"is_{arch}", True, raising=False)
    with boosted(arch=arch, enable=NAME) as boost:
        assert hosts.dry_run(UNIFIED, job.run).items() >= SHIPPED.items()
        assert (boost.calls(NAME), hosts.site_state(NAME, UNIFIED)) == (1, "on")
    with boosted(arch=arch, enable=NAME, set=f"{NAME}.tile=16"):
        assert hosts.dry_run(UNIFIED, job.run)["TILE_SIZE"] == 16


@pytest.mark.parametrize(
    ("value", "shape", "cause"),
    [
        ("tile=48", {}, "power of two"),
        ("tile=4096", {}, "from 16 to 256"),
        ("tile=256", {"head_dim": 256}, "shared memory"),
        ("block_m=128", {"head_dim": 512}, "shared memory"),
        ("block_m=16", {"kv_heads": 1}, "query heads of one KV head"),
    ],
)
def test_an_invalid_tile_gives_one_warning_and_the_stock_launch(value, shape, cause):
    jobs = [job_for(length, **shape) for length in (70, 90)]
    stock = [hosts.dry_run(UNIFIED, job.run) for job in jobs]
    with boosted(arch="gfx1150", set=f"{no_limits(NAME)},{NAME}.{value}") as boost:
        assert [hosts.dry_run(UNIFIED, job.run) for job in jobs] == stock
        (warning,) = boost.warnings
        assert cause in warning


def test_a_head_group_too_large_for_the_first_tile_gets_one_that_holds_it():
    job = job_for(70, heads=128, kv_heads=1, head_dim=16)
    with boosted(**ANYWHERE) as boost:
        launch = hosts.dry_run(UNIFIED, job.run)
        assert (launch["BLOCK_M"], launch["BLOCK_Q"], boost.calls(NAME)) == (128, 1, 1)


def test_head_dim_512_is_offered_only_tiles_that_fit():
    (patch,) = registry.at_its_sites(BY_NAME[NAME])
    with boosted(arch="gfx1151") as boost:
        spec = UnifiedAttentionSpec(
            devices.get(devices.CPU), "bfloat16", 8, 2, 512, 900, 1, 900, True, False
        )
        offered = patch.candidates(spec)
        assert max(dict(choice.parameters)["block_m"] for choice in offered) == 64
        assert 3 <= len(offered) < len(patch.implementation.candidates(spec))
        assert boost.warnings == []


def test_a_tile_that_fails_to_launch_is_dropped_and_the_stock_launch_runs(monkeypatch):
    from triton.runtime.errors import OutOfResources

    job = job_for(20, heads=2, kv_heads=1, head_dim=512)
    kernel, attempts = hosts.kernel(UNIFIED), []
    run = kernel.run

    def run_on_a_smaller_card(*args, **kwargs):
        if kwargs["BLOCK_M"] > 16:
            attempts.append(kwargs)
            raise OutOfResources(66560, 65536, "shared memory")
        return run(*args, **kwargs)

    monkeypatch.setattr(kernel, "run", run_on_a_smaller_card)
    with boosted(**ANYWHERE) as boost:
        for _ in range(2):
            hosts.assert_close(job.run(), job.reference())
        assert (len(attempts), len(boost.warnings), boost.calls(NAME)) == (1, 1, 0)
