"""What `w4a16-tile` does to vLLM's launch."""

import pytest
import torch

from tests.rig import launches as hosts
from tests.rig.boost import boosted
from tests.rig.launches import W4A16

NAME = "w4a16-tile"
LAYERS = [(19456, 2560), (2560, 9728), (6144, 2560), (2560, 4096)]
SHIPPED = {"BLOCK_M": 64, "BLOCK_N": 256, "BLOCK_K": 64, "num_warps": 8, "num_stages": 2}


def call_for(m=660, n=2560, k=4096, group_size=128):
    """Only for dry runs: the tensors are never filled."""
    host = hosts.module(W4A16)
    x, scales = (torch.empty(s, dtype=torch.bfloat16) for s in ((m, k), (n, k // group_size)))
    weights = torch.empty(n, k // 8, dtype=torch.int32)
    return lambda: host.triton_w4a16_skinny_fmt_gemm(x, weights, scales, group_size)


@pytest.mark.parametrize(("n", "k"), LAYERS)
def test_shipped_rule(n, k):
    call = call_for(660, n, k)
    with boosted(arch="gfx1150") as boost:
        assert hosts.changes(W4A16, call) == SHIPPED | {"grid": (11, n // 256)}
        assert (boost.calls(NAME), boost.warnings) == (1, [])


@pytest.mark.parametrize(
    "settings", [{"arch": "gfx1150"}, {"arch": "gfx1100", "enable": NAME}], ids=str
)
def test_limits_hold_for_the_rule_and_for_enable(settings):
    calls = [*(call_for(m) for m in (512, 513, 1024, 1025)), call_for(n=4096, k=2560)]
    with boosted(**settings):
        taken = [hosts.dry_run(W4A16, call)["BLOCK_N"] == 256 for call in calls]
    assert taken == [False, True, True, False, False]


def test_other_cards_and_batch_invariant_mode_stay_stock(monkeypatch):
    call = call_for()
    with boosted(arch="gfx1100", set=f"{NAME}.block_n=64"):
        assert hosts.changes(W4A16, call) == {}
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with boosted(arch="gfx1150", enable=NAME):
        assert hosts.changes(W4A16, call) == {}


def test_block_k_follows_the_group_size_from_call_to_call():
    calls = [call_for(group_size=size) for size in (128, 32, 64)]
    with boosted(arch="gfx1150") as boost:
        assert [hosts.dry_run(W4A16, call)["BLOCK_K"] for call in calls] == [64, 32, 64]
        assert (boost.calls(NAME), boost.warnings) == (3, [])


@pytest.mark.parametrize(
    ("parameter", "argument", "value"),
    [
        ("block_m", "BLOCK_M", 32),
        ("block_n", "BLOCK_N", 64),
        ("block_k", "BLOCK_K", 16),
        ("warps", "num_warps", 2),
        ("stages", "num_stages", 1),
        ("waves_per_eu", "waves_per_eu", 2),
    ],
)
def test_a_value_that_the_user_set_is_never_overwritten(parameter, argument, value):
    call = call_for()
    with boosted(arch="gfx1150", set=f"{NAME}.{parameter}={value}"):
        launch = hosts.dry_run(W4A16, call)
    assert launch.items() >= (SHIPPED | {argument: value}).items()
    assert launch["grid"] == (-(-660 // launch["BLOCK_M"]), 2560 // launch["BLOCK_N"])


@pytest.mark.parametrize(
    ("value", "group_size", "cause"),
    [
        ("block_n=100", 128, "power of two"),
        ("block_k=64", 32, "group size"),
        ("block_k=128", 128, "shared memory"),
    ],
)
def test_an_invalid_tile_gives_one_warning_and_the_stock_launch(value, group_size, cause):
    calls = [call_for(m, group_size=group_size) for m in (660, 700)]
    stock = [hosts.dry_run(W4A16, call) for call in calls]
    with boosted(arch="gfx1150", set=f"{NAME}.{value}") as boost:
        assert [hosts.dry_run(W4A16, call) for call in calls] == stock
        (warning,) = boost.warnings
        assert cause in warning


@pytest.mark.parametrize("probe", ["_on_gfx1151", "_on_gfx12x"])
def test_the_shipped_rule_yields_to_the_hosts_own_table(probe, monkeypatch):
    # With groups of 32, one of gfx1151's tuned tiles is an untuned card's tile for a smaller M.
    calls = [call_for(660, n, k, size) for n, k in LAYERS for size in (32, 128)]
    monkeypatch.setattr(hosts.module(W4A16), probe, lambda: True)
    stock = [hosts.dry_run(W4A16, call) for call in calls]
    with boosted(arch="gfx1150"):  # As if a fork had given that card a table too.
        assert hosts.site_state(NAME, W4A16) == "on"
        assert [hosts.dry_run(W4A16, call) for call in calls] == stock
        assert hosts.site_state(NAME, W4A16) == "trial"
