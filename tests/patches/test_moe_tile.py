"""Which of vLLM's launches `moe-tile` takes, and that they stay right."""

import importlib.resources
import json

import pytest
import torch

import rocm_boost
from rocm_boost.bench.workloads import HostMissing
from rocm_boost.calls.experts import routing
from rocm_boost.patches import moe_tile
from tests.rig import launches, moe
from tests.rig.boost import boosted
from tests.rig.installation import site
from tests.rig.launches import assert_close
from tests.rig.moe import NAME, fp8_utils, fused_moe
from tests.rig.stand_in_gpu import stand_in_gpu

pytestmark = pytest.mark.slow

SHIPPED = (16, 32, 256, 2)
USERS = {"BLOCK_SIZE_M": 32, "BLOCK_SIZE_N": 16, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 1}
USERS_TILE = (32, 16, 32, 4)


@pytest.fixture(autouse=True)
def unread_files():
    """vLLM remembers which config files it has found."""
    look_ups = (fused_moe.get_moe_configs, fp8_utils.get_w8a8_block_fp8_configs)
    for look_up in look_ups:
        look_up.cache_clear()
    yield
    for look_up in look_ups:
        look_up.cache_clear()


def qwen(tokens=1, *, dtype=torch.float16, experts=128, width=768, down=False, fp8=False, **config):
    """A product of Qwen3-30B-A3B's size, for dry runs only: its weights have no memory."""
    n, k = (2048, width) if down else (2 * width, 2048)
    stored, blocks = (torch.float8_e4m3fn, [128, 128]) if fp8 else (dtype, None)
    x = torch.empty(tokens * 8 if down else tokens, k, dtype=stored)
    weights = torch.empty(1, dtype=stored).expand(experts, n, k)
    scales = (torch.ones(len(x), k // 128), torch.ones(experts, n // 128, k // 128))
    tensors = (x, weights, torch.empty(tokens, 8, n, dtype=dtype), *(scales if fp8 else [None] * 2))
    shapes = (experts, 2 * width, 2048), (experts, 2048, width)

    def call():
        scheme = "fp8_w8a8" if fp8 else None
        found = fused_moe.try_get_optimal_moe_config(*shapes, 8, scheme, tokens, blocks)
        blocks_of_rows = routing.unsorted(torch.zeros(tokens, 8), found["BLOCK_SIZE_M"])
        settings = (False, 1 if down else 8, config or found, None, fp8, *[False] * 4, blocks)
        fused_moe.invoke_fused_moe_triton_kernel(*tensors, None, *blocks_of_rows, *settings)

    return call


def stays_stock(call, **settings):
    stock = moe.dry_tile(call)
    with boosted(**settings) as boost:
        tile = moe.dry_tile(call)
        assert (boost.warnings, boost.calls(NAME)) == ([], int(tile != stock))
    return tile == stock


def state(name="vllm.fused-moe"):
    found = site(rocm_boost.status(), NAME, name)
    return found["state"], found["reason"]


def test_the_shipped_rule_takes_both_products():
    calls = [qwen(tokens, down=down) for tokens in (1, 32) for down in (False, True)]
    with boosted(arch="gfx1151") as boost:
        assert [moe.dry_tile(call) for call in calls] == [SHIPPED] * 4
        assert (boost.calls(NAME), boost.warnings) == (4, [])
        assert state() == ("on", "shipped rule for gfx1151")
        assert state("vllm.block-fp8")[0] == "trial"


@pytest.mark.parametrize(
    "other",
    [{"tokens": 33}, {"dtype": torch.bfloat16}, {"experts": 64}, {"width": 384}, {"fp8": True}],
    ids=str,
)
def test_what_was_not_timed_needs_a_trial_or_enable(other):
    assert stays_stock(qwen(**other), arch="gfx1151")
    assert not stays_stock(qwen(**other), arch="gfx1151", enable=NAME)


def test_newest_status_knows_that_gfx1250_never_launches_the_dense_kernel():
    with boosted(arch="gfx1250"):
        assert state("vllm.block-fp8") == ("off", "vLLM runs this GEMM in torch on gfx1250")
        assert state()[0] == "trial"


def test_other_cards_and_float32_stay_stock():
    assert stays_stock(qwen(), arch="gfx1150")
    assert stays_stock(qwen(dtype=torch.float32), arch="gfx1151", enable=NAME)


@pytest.mark.parametrize("variable", ["VLLM_BATCH_INVARIANT", "VLLM_TRITON_USE_TD"])
def test_modes_that_depend_on_the_tile_stay_stock(variable, monkeypatch):
    monkeypatch.setenv(variable, "1")
    monkeypatch.setattr(fused_moe, "set_triton_allocator", lambda _: None, raising=False)
    assert stays_stock(qwen(), arch="gfx1151", enable=NAME)
    if variable == "VLLM_BATCH_INVARIANT":
        assert stays_stock(moe.dense(m=1).run, arch="gfx1201", enable=NAME)


def test_a_config_that_the_caller_chose_is_kept():
    package = importlib.import_module(fused_moe.__package__)
    with boosted(arch="gfx1151", enable=NAME):
        assert moe.dry_tile(qwen()) == SHIPPED
        assert moe.dry_tile(qwen(**USERS)) == USERS_TILE
        with package.override_config(USERS):
            assert moe.dry_tile(qwen()) == USERS_TILE


def test_the_users_config_folder_is_obeyed(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", str(tmp_path))
    (tmp_path / "NVIDIA_H100_SHRINK.json").write_text("{}")  # LoRA's says nothing of experts.
    assert not stays_stock(qwen(), arch="gfx1151")
    (tmp_path / fused_moe.get_config_file_name(128, 768, None)).write_text(json.dumps({1: USERS}))
    fused_moe.get_moe_configs.cache_clear()
    with boosted(arch="gfx1151", enable=NAME):
        assert moe.dry_tile(qwen()) == USERS_TILE
        assert state() == ("off", "VLLM_TUNED_CONFIG_FOLDER holds your own MoE configs")


@pytest.fixture
def configs(tmp_path, monkeypatch):
    """An empty folder that both modules take for the `configs` beside them."""
    for module in (fused_moe, fp8_utils):
        monkeypatch.setattr(module, "__file__", str(tmp_path / "module.py"))
    (folder := tmp_path / "configs").mkdir()
    return folder


def test_a_file_that_the_user_put_inside_vllm_is_obeyed(configs):
    name = fused_moe.get_config_file_name(128, 768, None, None)
    card = name.partition("device_name=")[2].removesuffix(".json")
    dense = f"N=40,K=256,device_name={card},dtype=fp8_w8a8,block_shape=[128,128].json"
    for file in (name, dense):
        (configs / file).write_text(json.dumps({1: USERS}))
    calls = [qwen(), moe.dense(m=1).run]
    with boosted(arch="gfx1151", enable=NAME):
        assert [moe.dry_tile(call) for call in calls] == [USERS_TILE] * 2
        assert moe.dry_tile(qwen(experts=64)) == SHIPPED


def test_the_shipped_rule_yields_to_a_file_of_vllms_own(monkeypatch):
    monkeypatch.setattr(fused_moe, "get_moe_configs", lambda *_: {1: USERS})
    with boosted(arch="gfx1151"):
        assert moe.dry_tile(qwen()) == USERS_TILE
        assert state() == ("trial", "races the host's tuned launch at first use")


@pytest.mark.parametrize("is_edited", [False, True])
def test_newest_a_shipped_file_is_the_users_once_edited(is_edited, request, monkeypatch):
    name = "E=128,N=512,device_name=AMD_Radeon_R9700,dtype=fp8_w8a8,block_shape=[128,128].json"
    shipped = importlib.resources.files(fused_moe.__package__) / "configs" / name
    monkeypatch.setattr(fused_moe, "get_config_file_name", lambda *_: name)
    copy = request.getfixturevalue("configs") / name
    copy.write_bytes(shipped.read_bytes() + b"\n" * is_edited)
    assert stays_stock(qwen(600, width=512, fp8=True), arch="gfx1151", enable=NAME) == is_edited


@pytest.mark.parametrize(
    ("job", "value", "cause"),
    [
        (lambda: moe.experts(tokens=1, **moe.SCHEMES["int4"]), "block_k=256", "does not divide"),
        (lambda: moe.dense(m=1), "block_k=256", "does not divide"),
        (lambda: moe.experts(tokens=1), "block_n=256", "shared memory"),
    ],
    ids=["int4", "dense", "16-bit"],
)
def test_an_invalid_tile_gives_one_warning_and_the_stock_launch(job, value, cause):
    call = job().run
    stock = moe.dry_tile(call)
    with boosted(arch="gfx1201", enable=NAME, set=f"{NAME}.{value}") as boost:
        assert moe.dry_tile(call) == moe.dry_tile(call) == stock
        (warning,) = boost.warnings
        assert cause in warning


def check_each(rows, job, arch):
    for m, n, k, group, warps in rows:
        values = {"block_m": m, "block_n": n, "block_k": k, "group_m": group, "warps": warps}
        settings = {"arch": arch, "enable": NAME, "set": launches.assignments(NAME, values)}
        with boosted(**settings) as boost, moe.watching() as seen:
            output = job.run()
            assert (boost.calls(NAME), boost.warnings) == (1, [])
        assert [tile[1:] for tile in seen] == [(n, k, warps)]
        assert_close(output, job.reference())
        output.fill_(torch.nan)


@pytest.mark.parametrize("scheme", moe.SCHEMES)
@pytest.mark.parametrize(("phase", "tokens"), [("decode", 3), ("prefill", 101)])
def test_each_tile_of_the_experts_is_right(scheme, phase, tokens, device):
    # The second product, which also weighs each row. Neither N nor the rows fill their tiles.
    shape = {"hidden": 40, "width": 256, "down": True, **moe.SCHEMES[scheme]}
    weights = shape.get("weights", "unquantised")
    rows = getattr(moe_tile.EXPERT_TILES[weights], phase)
    if scheme == "fp8-blocks":
        rows = rows + getattr(moe_tile.EMULATED_FP8_TILES, phase)
    check_each(rows, moe.experts(device, tokens=tokens, **shape), "gfx1201")


@pytest.mark.parametrize(("phase", "m"), [("decode", 3), ("prefill", 130)])
def test_each_tile_of_the_dense_gemm_is_right(phase, m, device):
    rows = getattr(moe_tile.DENSE_TILES, phase) + getattr(moe_tile.EMULATED_FP8_TILES, phase)
    check_each(rows, moe.dense(device, m=m, n=136, k=200), "gfx1201")


def test_a_step_along_k_stays_within_a_group_of_scales(device):
    job = moe.dense(device, m=3, group_size=32)
    with boosted(arch="gfx1201", enable=NAME), moe.watching() as seen:
        assert_close(job.run(), job.reference())
    assert seen == [(32, 16, 32, 4)]


def test_cards_without_fp8_instructions_get_short_steps():
    calls = [moe.dense(m=1).run, qwen(fp8=True)]
    for arch, depth in (("gfx1100", 32), ("gfx1151", 32), ("gfx1200", 128)):
        with boosted(arch=arch, enable=NAME):
            assert [moe.dry_tile(call)[2] for call in calls] == [depth] * 2


def test_bench_and_tune_skip_fp8_on_such_a_card():
    with stand_in_gpu("gfx1151"), pytest.raises(HostMissing, match="too slow to compile"):
        moe.dense(m=1)


@pytest.mark.parametrize(
    ("tokens", "kind", "heights"),
    [
        (1, {}, [16, 16]),  # vLLM leaves so few rows unsorted.
        (100, {}, [32, 32]),  # It dealt these into blocks of 64.
        (100, {"is_sharded": True}, [32, 32]),
        (1, {"is_int4": True}, [16, 16]),
        (50, {"is_int4": True, "is_sharded": True}, [32, 32]),
    ],
    ids=str,
)
def test_a_whole_layer(tokens, kind, heights, device):
    layer = moe.Layer(device, tokens, **kind)
    with boosted(arch="gfx1151", enable=NAME) as boost, moe.watching() as seen:
        output = layer.run()
        assert (boost.calls(NAME), boost.warnings) == (2, [])
    assert [tile[0] for tile in seen] == heights
    assert_close(output, layer.reference())


def test_a_tile_is_never_higher_than_vllms_blocks(device):
    layer = moe.Layer(device, 7)
    with boosted(arch="gfx1151", enable=NAME, set=f"{NAME}.block_m=64"), moe.watching() as seen:
        assert_close(layer.run(), layer.reference())
    assert seen == [SHIPPED] * 2


def test_newest_the_class_that_a_server_uses_calls_our_wrappers():
    served = importlib.import_module(f"{fused_moe.__package__}.experts.triton_moe")
    names = [name for name in vars(served) if name.startswith(("invoke_fused_moe", "try_get_opt"))]
    stock = [getattr(served, name) for name in names]
    with boosted(arch="gfx1151"):
        assert [getattr(served, name).__wrapped__ for name in names] == stock
    assert len(names) == 3
