"""The proxy in a kernel's place is that kernel in every other way."""

import copy
import inspect

import pytest
import torch
import triton

from tests.rig import launches as hosts
from tests.rig.boost import boosted
from tests.rig.launches import ENCODER, TEXT, UNIFIED, W4A16
from tests.rig.rocm_torch import rocm_torch

NAME = "prefill-tile"
NARROWEST = {"arch": "gfx1150", "set": f"{NAME}.block_n=16"}
SHAPE = {"lengths": [70], "heads": 1, "head_dim": 32}
PAGED = SHAPE | {"contexts": [9], "kv_heads": 1}


def launch_of(job, workload=ENCODER):
    """The stock launch's grid, and its arguments by name."""
    with hosts.watching(workload, execute=False) as seen:
        job.run()
    return seen[0].pop("grid"), seen[0]


def test_attributes_type_and_identity(monkeypatch):
    stock = hosts.kernel(ENCODER)
    with boosted(**NARROWEST):
        proxy = hosts.kernel(ENCODER)
        assert proxy is not stock
        assert isinstance(proxy, type(stock))
        assert callable(proxy)
        assert (proxy, hash(proxy), proxy.__name__) == (stock, hash(stock), "_fwd_kernel")
        assert proxy.arg_names is stock.arg_names
        assert type(copy.copy(proxy)) is type(stock)
        monkeypatch.setattr(proxy, "a_profilers_note", 1, raising=False)
        assert stock.a_profilers_note == 1
    assert hosts.kernel(ENCODER) is stock


@pytest.mark.parametrize("workload", [TEXT, UNIFIED])
def test_a_wrapped_launcher_keeps_its_signature_and_is_put_back(workload):
    host, name = hosts.module(workload), hosts.launcher_name(workload)
    stock = getattr(host, name)
    with boosted(**NARROWEST):
        assert getattr(host, name) is not stock
        assert inspect.signature(getattr(host, name)) == inspect.signature(stock)
    assert getattr(host, name) is stock


def test_warmup_launches_nothing(device):
    grid, arguments = launch_of(hosts.build(ENCODER, device, **SHAPE))
    with boosted(**NARROWEST) as boost:
        hosts.kernel(ENCODER).warmup(grid=grid, **arguments)
        assert boost.calls(NAME) == 0
    assert arguments["Out"].isnan().all()


def test_a_proxy_that_outlives_deactivation_is_idle():
    grid, arguments = launch_of(hosts.build(ENCODER, **SHAPE))
    with boosted(**NARROWEST):
        proxy = hosts.kernel(ENCODER)
        assert hosts.dry_run(ENCODER, lambda: proxy[grid](**arguments))["BLOCK_N"] == 16
    assert hosts.dry_run(ENCODER, lambda: proxy[grid](**arguments))["BLOCK_N"] != 16


def test_constants_may_be_passed_by_position():
    grid, arguments = launch_of(hosts.build(ENCODER, **SHAPE))
    positional = [arguments[name] for name in hosts.kernel(ENCODER).arg_names]
    with boosted(**NARROWEST):
        changed = hosts.changes(ENCODER, lambda: hosts.kernel(ENCODER)[grid](*positional))
    assert changed == {"BLOCK_N": 16}


def test_a_bad_launch_raises_tritons_own_error(device):
    grid, arguments = launch_of(hosts.build(ENCODER, device, **SHAPE))
    del arguments["stride_qh"]
    with boosted(**NARROWEST) as boost:
        with pytest.raises(TypeError, match="stride_qh") as raised:
            hosts.kernel(ENCODER)[grid](**arguments)
        assert (raised.value.__context__, boost.warnings) == (None, [])


@pytest.mark.parametrize("change", ["autotuned", "renamed argument"])
def test_a_kernel_that_has_moved_is_left_alone(change, monkeypatch):
    kernel = hosts.kernel(ENCODER)
    if change == "autotuned":
        monkeypatch.setattr(kernel, "configs", [triton.Config({})], raising=False)
    else:
        names = [name.replace("BLOCK_N", "KV_TILE") for name in kernel.arg_names]
        monkeypatch.setattr(kernel, "arg_names", names)
    with boosted(**NARROWEST) as boost:
        assert hosts.kernel(ENCODER) is kernel
        assert (hosts.site_state(NAME, ENCODER), boost.warnings) == ("unsupported", [])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_core_a_launcher_traced_by_torch_compile_still_runs(backend, device):
    """The launch is replayed, since the launcher asks the platform things that do not trace.

    It is the 4-bit GEMM's because Inductor fails on vLLM's attention kernel.
    """
    job = hosts.build(W4A16, device, m=70, n=72, k=128, group_size=64)
    grid, arguments = launch_of(job, W4A16)
    host = hosts.module(W4A16)

    def launcher(x, out):
        host._triton_w4a16_skinny_fmt_kernel[grid](**{**arguments, "a_ptr": x, "c_ptr": out})
        return out

    out = arguments["c_ptr"].fill_(torch.nan)
    torch.compiler.reset()
    with boosted(**NARROWEST) as boost:
        compiled = torch.compile(launcher, fullgraph=True, backend=backend)
        hosts.assert_close(compiled(arguments["a_ptr"], out), job.reference())
        assert boost.warnings == []


@pytest.mark.parametrize("workload", [ENCODER, TEXT, UNIFIED])
@pytest.mark.slow
def test_a_trial_rehearses_in_scratch_memory_and_launches_for_real_once(workload, monkeypatch):
    monkeypatch.setattr("rocm_boost.tuning.sizes.MIN_FLOPS", 0)
    monkeypatch.setattr("rocm_boost.tuning.race._MAX_ROUNDS", 1)
    monkeypatch.setattr("rocm_boost.tuning.conditions.SECONDS", 0)
    job = hosts.build(workload, **(SHAPE if workload == ENCODER else PAGED))
    settings = {"set": f"{NAME}.block_n=16", "disable": "attention-kernel,paged-attention"}
    with rocm_torch("gfx1151"), boosted(**settings), hosts.watching(workload) as seen:
        output = job.run()
    hosts.assert_close(output, job.reference())
    real = [launch.get("Out", launch.get("output_ptr")) is output for launch in seen]
    assert len(real) > 2
    assert real == [False] * (len(real) - 1) + [True]
