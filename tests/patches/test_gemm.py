"""Which backend takes SGLang's linear layers, and what happens when one fails."""

import gc
import importlib
import sys
import weakref

import pytest
import torch

from rocm_boost.hardware import devices
from rocm_boost.report import states
from tests.rig.boost import BY_NAME, boosted
from tests.rig.linear_layer import Linear
from tests.rig.rocm_torch import rocm_torch

pytestmark = pytest.mark.usefixtures("no_aiter_yet")

RULE = {"arch": "gfx1250"}
ENABLED = {"arch": "gfx1201", "enable": "gemm"}


def status():
    return states.describe(BY_NAME["gemm"], [devices.get(devices.CPU)])


@pytest.fixture
def ours(monkeypatch):
    """The tile of each call of our GEMM, which does not run."""
    tiles = []

    def linear(x, weight, bias, *, tile):
        tiles.append(tile)
        return torch.zeros(())

    monkeypatch.setattr("rocm_boost.ops.gemm.linear", linear)
    return tiles


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("bias", [True, False])
def test_gfx1250_imports_aiter_at_the_first_eligible_call(host, aiter, dtype, bias):
    layer, wide = Linear(host, dtype=dtype, bias=bias), Linear(host, dtype=torch.float32)
    with boosted(**RULE) as boost:
        wide.assert_stock(wide.input(5))
        assert "no tuned rows" in status()["reason"]
        assert not aiter.is_imported
        layer.check(layer.input(5))
        layer.check(layer.input(2, 3))
        assert aiter.calls == [{"m": m, "n": 24, "k": 40, "bias": bias} for m in (5, 6)]
        assert (aiter.imports, boost.calls("gemm"), boost.warnings) == (1, 2, [])


@pytest.mark.parametrize(
    "settings",
    [
        {"arch": "gfx1201"},
        {"arch": "gfx942", "set": "gemm.backend=aiter"},
        RULE | {"disable": "gemm", "enable": "gemm"},
        RULE | {"set": "gemm.backend=torch"},
        {"enable": "gemm", "set": "gemm.backend=torch"},
    ],
    ids=str,
)
def test_otherwise_aiter_is_never_imported(host, aiter, settings):
    layer = Linear(host)
    with boosted(**settings) as boost:
        layer.assert_stock(layer.input(5))
        assert (aiter.is_imported, boost.calls("gemm"), boost.warnings) == (False, 0, [])


def test_aiter_is_not_given_a_cpu_tensor(host, aiter, ours):
    layer = Linear(host)
    with boosted(enable="gemm"):
        layer(layer.input(5))
    assert not aiter.is_imported


@pytest.mark.parametrize("step", ["import", "call"])
def test_a_failing_aiter_gives_one_warning_and_stock_from_there_on(host, aiter, step, monkeypatch):
    monkeypatch.setenv("RIG_AITER_FAIL", step)
    layer = Linear(host)
    with boosted(**RULE) as boost:
        for rows in (5, 5, 9):
            layer.assert_stock(layer.input(rows))
        (warning,) = boost.warnings
        assert "told to fail" in warning
        assert len(aiter.calls) == (step == "call")
        assert (boost.calls("gemm"), status()["state"]) == (0, "failed")


def test_a_failed_import_of_aiter_does_not_keep_the_model_alive(host, aiter, monkeypatch):
    monkeypatch.setenv("RIG_AITER_FAIL", "import")
    layer = Linear(host)
    weight = weakref.ref(layer.weight)
    with boosted(**RULE) as boost:
        layer(layer.input(5))
        del layer
        gc.collect()
        assert (len(boost.warnings), weight()) == (1, None)


def test_trials_try_a_broken_aiter_once_and_say_so(host, aiter, ours, monkeypatch):
    monkeypatch.setenv("RIG_AITER_FAIL", "import")
    monkeypatch.setattr("rocm_boost.tuning.sizes.MIN_FLOPS", 0)
    attempts = []
    real = importlib._bootstrap._load_unlocked

    def counting(spec):
        attempts.append(spec.name)
        return real(spec)

    monkeypatch.setattr(importlib._bootstrap, "_load_unlocked", counting)
    layer = Linear(host)
    with rocm_torch("gfx1250"), boosted() as boost:
        for rows in (128, 600):
            layer.assert_stock(layer.input(rows))
        assert ours, "no trial ran"
        assert attempts.count("aiter") == 1
        assert sum("told to fail" in warning for warning in boost.warnings) == 1


def test_out_of_memory_passes_through_and_is_not_held_against_aiter(host, aiter, monkeypatch):
    layer, error = Linear(host), torch.OutOfMemoryError("HIP out of memory")
    with boosted(**RULE) as boost:
        layer.check(layer.input(5))
        with monkeypatch.context() as patch:
            patch.setattr("aiter.tuned_gemm.tgemm.mm", lambda *_: (_ for _ in ()).throw(error))
            with pytest.raises(torch.OutOfMemoryError) as raised:
                layer(layer.input(5))
        layer.check(layer.input(5))
        assert (raised.value, boost.calls("gemm"), boost.warnings) == (error, 2, [])


def test_pypis_unrelated_aiter_is_not_imported(host, tmp_path, monkeypatch):
    (tmp_path / "aiter").mkdir()
    (tmp_path / "aiter/__init__.py").write_text('"""Asynchronous iterators."""')
    monkeypatch.syspath_prepend(tmp_path)
    layer = Linear(host)
    with boosted(**RULE) as boost:
        layer.assert_stock(layer.input(5))
        assert ("aiter" in sys.modules, boost.calls("gemm"), boost.warnings) == (False, 0, [])


@pytest.mark.parametrize("value", ["0", "1"])
def test_sglangs_own_switch_wins_either_way(host, aiter, value, monkeypatch):
    monkeypatch.setenv("SGLANG_USE_ROCM_AITER_TGEMM", value)
    layer = Linear(host)
    with boosted(**RULE, enable="gemm") as boost:
        layer.assert_stock(layer.input(5))
        assert (aiter.is_imported, boost.calls("gemm"), status()["state"]) == (False, 0, "off")


@pytest.mark.parametrize("value", ["false", "0", "Off"])
def test_sglang_use_aiter_off_keeps_aiter_out(host, aiter, ours, value, monkeypatch):
    monkeypatch.setenv("SGLANG_USE_AITER", value)
    layer = Linear(host)
    with rocm_torch("gfx1250"), boosted() as boost:
        layer.assert_stock(layer.input(5))
        assert boost.calls("gemm") == 0
    with boosted(**RULE, enable="gemm"):
        layer(layer.input(5))
    assert (aiter.is_imported, len(ours)) == (False, 1)


@pytest.mark.parametrize("bias", [True, False], ids=["bias-core", "plain"])
def test_enable_uses_our_gemm_without_aiter(host, device, bias):
    layer = Linear(host, device, bias=bias)
    with boosted(**ENABLED) as boost:
        layer.check(layer.input(2, 35))
        assert (boost.calls("gemm"), boost.warnings) == (1, [])


@pytest.mark.parametrize(
    ("m", "n", "k", "fits"),
    [(2**27 - 1, 16, 16, True), (2**27, 8, 16, False), (2**27, 16, 8, False)],
    ids=["under", "input", "output"],
)
def test_operands_too_large_for_aiter(host, aiter, ours, m, n, k, fits, monkeypatch):
    layer = Linear(host, n=n, k=k)
    x = torch.empty(m, k, dtype=torch.bfloat16)  # Never touched, so it takes no memory.
    taken = []
    monkeypatch.setattr("aiter.tuned_gemm.tgemm.mm", lambda *_: taken.append("aiter") or x)
    monkeypatch.setattr("torch.nn.functional.linear", lambda *_: taken.append("stock"))
    with boosted(**RULE):
        layer(x)
    assert taken == ["aiter" if fits else "stock"]
    with boosted(**RULE, enable="gemm"):
        layer(x)
    assert (taken[1:], len(ours)) == ((["aiter"], 0) if fits else ([], 1))


def test_set_chooses_the_backend_and_its_tile(host, aiter, ours):
    layer = Linear(host)
    with boosted(**RULE, set="gemm.backend=triton,gemm.block_m=32,gemm.warps=2") as boost:
        layer(layer.input(5))
        assert [(tile.block_m, tile.warps) for tile in ours] == [(32, 2)]
        assert (aiter.is_imported, boost.warnings) == (False, [])
    with boosted(**ENABLED, set="gemm.backend=aiter"):
        layer.check(layer.input(5))
    assert len(aiter.calls) == 1


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("gemm.backend=aiter", "aiter is not installed"),
        ("gemm.block_m=512,gemm.block_k=256", "shared memory"),
        ("gemm.block_m=100", "power of two"),
    ],
)
def test_values_that_cannot_be_used_give_one_warning_and_the_stock_call(host, values, cause):
    layer = Linear(host)
    with boosted(**ENABLED, set=values) as boost:
        for rows in (5, 9):
            layer.assert_stock(layer.input(rows))
        (warning,) = boost.warnings
        assert cause in warning
        assert boost.calls("gemm") == 0


def test_no_first_use_of_a_backend_in_graph_capture(host, aiter):
    layer = Linear(host)
    with rocm_torch("gfx1250") as machine, boosted(disable="trial") as boost:
        machine.capturing = True
        layer.assert_stock(layer.input(5))
        assert not aiter.is_imported
        machine.capturing = False
        layer.check(layer.input(5))
        machine.capturing = True
        layer.check(layer.input(5))
        layer.assert_stock(layer.input(9))
        assert [call["m"] for call in aiter.calls] == [5, 5]
        assert (machine.synchronized, boost.warnings) == ([], [])


def test_the_kill_switch_leaves_the_hosts_own_objects(host):
    def targets():
        return getattr(host, "apply_unquantized_linear", None), host.UnquantizedLinearMethod.apply

    stock = targets()
    with boosted(**RULE):
        assert targets() != stock
        with boosted(**RULE, disable="gemm"):
            assert targets() == stock
    assert targets() == stock


def test_trainable_weights_without_gradients_and_autocast_to_their_dtype_are_taken(host, aiter):
    layer = Linear(host).requires_grad_()
    with boosted(**RULE), torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        layer.check(layer.input(5))
    assert len(aiter.calls) == 1
