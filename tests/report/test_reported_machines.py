"""Machines and settings from public bug reports. Detection is real: none sets ROCM_BOOST_ARCH."""

import json
import os
import sys
import sysconfig

import pytest
import torch

import rocm_boost
from rocm_boost import import_hook
from rocm_boost.bench import workloads
from rocm_boost.hardware import child
from tests import rig
from tests.rig.boost import no_limits
from tests.rig.installation import CUTOFF, advice, patch, running_on, site, status_on

pytestmark = pytest.mark.usefixtures("installation")
STATUS = ["-m", "rocm_boost", "--json", "--timeout", "200"]


def long_attention():
    return workloads.build(
        "diffusers:attention", "cpu", "bfloat16", tokens=600, heads=2, head_dim=64
    )


def is_right(job):
    return torch.allclose(job.run().double(), job.reference(), atol=0.02)


def test_gates_follow_the_tensor_beside_a_display_gpu():
    """ROCm/TheRock#3392"""
    job = long_attention()
    with running_on("gfx1036", "gfx1201", set=no_limits("chunking")) as (machine, boost):
        calls = []
        for machine.tensors_on in (0, 1, 0):
            assert is_right(job)
            calls.append(boost.calls("chunking"))
        assert os.environ[CUTOFF] == "1"
        report = rocm_boost.status()
    assert calls == [0, 1, 1]
    assert [gpu["arch"] for gpu in report["gpus"]] == ["gfx1036", "gfx1201"]
    assert (patch(report, "miopen")["state"], patch(report, "chunking")["calls"]) == ("on", 1)
    assert "HIP_VISIBLE_DEVICES=1." in advice(report, "display-gpu")


def test_nothing_touches_an_unusable_second_gpu(installation, monkeypatch):
    """unslothai/unsloth#8792"""
    checked = []

    def answers(function, arguments, *_):
        checked.extend(arguments)
        yield True

    installation.bundle_aotriton("0.99.0")  # Unknown, so that any card may be experimental.
    monkeypatch.setattr(child, "answers", answers)
    job = long_attention()
    with running_on("gfx1101", "gfx1036") as (machine, boost):
        assert is_right(job)
    assert (checked, boost.warnings) == (["cuda:0"], [])
    assert 1 not in machine.synchronized


@pytest.mark.slow
def test_status_names_an_unusable_second_gpu(installation):
    """unslothai/unsloth#8792"""
    report = json.loads(installation.run(STATUS, "gfx1101 gfx1036/raise").stdout)
    good, bad = report["gpus"]
    assert (good["arch"], good["attention"], good["error"]) == ("gfx1101", "passed", None)
    assert "invalid device function" in bad["error"]
    assert "GPU 1 (gfx1036)" in advice(report, "unusable-gpu")
    assert "HIP_VISIBLE_DEVICES=0." in advice(report, "unusable-gpu")
    assert [patch(report, name)["state"] for name in ("wide-heads", "miopen")] == ["on", "on"]


@pytest.mark.slow
def test_a_gpu_without_properties_does_not_break_torchs_start_up(installation):
    """pytorch/pytorch#140398"""
    program = """
        import json, torch, rocm_boost

        torch.cuda.init()
        print(json.dumps(rocm_boost.status()))
    """
    done = installation.run(program, "gfx1201 gfx1100/raise-when-asked")
    assert done.stderr == ""
    assert [gpu["arch"] for gpu in done.json["gpus"]] == ["gfx1201", None]
    assert patch(done.json, "miopen")["reason"] == "torch cannot describe GPU 1"
    assert "invalid device ordinal" in advice(done.json, "unusable-gpu")


@pytest.mark.parametrize(
    ("name", "arch", "family"),
    [("gfx906:sramecc+:xnack-", "gfx906", "GCN"), ("gfx1310", "gfx1310", None)],
)
def test_suffixes_and_unknown_cards(name, arch, family):
    """vladmandic/sdnext#4520"""
    job = long_attention()
    with running_on(name, set=no_limits("chunking")) as (_, boost):
        assert is_right(job)
        report = rocm_boost.status()
    assert (report["gpus"][0]["arch"], report["gpus"][0]["family"]) == (arch, family)
    states = {entry["name"]: (entry["state"], entry["calls"]) for entry in report["patches"]}
    of_servers = ("worker-settings", "trial-pause", "memory-reserve", "graph-warm-up")
    for always_on in ("attention-fallback", *of_servers):
        assert states.pop(always_on) == ("on", 0)
    assert set(states.values()) == {("off", 0)}
    assert boost.warnings == []


def test_an_override_that_hides_a_cards_repairs(installation):
    """ROCm/legacy-rocm-build#5696"""
    installation.driver_lists("gfx1201", "gfx1151")
    installation.setenv("HSA_OVERRIDE_GFX_VERSION", "12.0.1")
    said = advice(status_on("gfx1201", "gfx1201"), "override")
    assert "your gfx1151" in said
    assert "repairs (vision-attention and wide-heads) are being missed" in said
    installation.setenv("HIP_VISIBLE_DEVICES", "0")
    assert not advice(status_on("gfx1201"), "override")


@pytest.mark.slow
def test_an_empty_override(installation):
    """ROCm/ROCR-Runtime#354"""
    report = json.loads(installation.run(STATUS, "", {"HSA_OVERRIDE_GFX_VERSION": ""}).stdout)
    assert [entry["remedy"] for entry in report["advice"]] == ["Unset HSA_OVERRIDE_GFX_VERSION."]
    assert patch(report, "chunking")["reason"] == "torch sees no GPU"


@pytest.mark.parametrize(("value", "is_used"), [("false", False), ("", True)])
def test_aiter_switched_off_is_not_imported(installation, monkeypatch, value, is_used):
    """ROCm/TheRock#7897"""
    job = workloads.build("sglang:linear", "cpu", "bfloat16", m=40, n=32, k=32)
    monkeypatch.syspath_prepend(rig.AITER)
    for name in ("aiter", "aiter.tuned_gemm"):
        monkeypatch.setitem(sys.modules, name, None)  # So that the test leaves none behind.
        monkeypatch.delitem(sys.modules, name)
    installation.setenv("SGLANG_USE_AITER", value)
    with running_on("gfx1250", disable="trial") as (_, boost):
        assert is_right(job)
        rocm_boost.status()
        assert ("aiter" in sys.modules, boost.calls("gemm")) == (is_used, is_used)


def test_cudnn_benchmark_is_left_alone(monkeypatch):
    """unslothai/unsloth#11636"""
    assert not advice(status_on("gfx1201"), "cudnn-benchmark")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert "first decode" in advice(status_on("gfx1201"), "cudnn-benchmark")
    assert torch.backends.cudnn.benchmark is True


@pytest.mark.slow
def test_no_torch_distributed_and_a_host_whose_import_raises(installation):
    """unslothai/unsloth#7992"""
    installation.install("diffusers", {"__init__.py": "import torch\ntorch.distributed.get_rank"})
    program = """
        import importlib, json, pkgutil, traceback, torch, rocm_boost.calls.sdpa as sdpa
        from rocm_boost.cli import main

        try:
            import diffusers
        except AttributeError as error:
            frames = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
            assert "get_rank" in str(error) and not error.__context__
            assert frames[-1].endswith("diffusers/__init__.py") and len(frames) == 2, frames
        else:
            raise SystemExit("the host's error was swallowed")
        for module in pkgutil.iter_modules(sdpa.__path__):
            importlib.import_module(f"{sdpa.__name__}.{module.name}")
        raise SystemExit(main(["--json", "--timeout", "200"]))
    """
    variables = {"STAND_IN_NO_DISTRIBUTED": "1"}
    done = installation.run(program, "gfx1201", variables, path=installation.root / "packages")
    report = json.loads(done.stdout)
    assert (report["gpus"][0]["attention"], done.stderr) == ("passed", "")
    assert site(report, "chunking", "diffusers.dispatch")["state"] == "unsupported"


@pytest.mark.slow
def test_where_no_pth_file_runs(installation):
    """python/cpython#109309"""
    program = """
import json, os, sitecustomize, torch, rocm_boost
torch.cuda.init()
reports = [rocm_boost.status(), os.environ.get("MIOPEN_SEARCH_CUTOFF")]
rocm_boost.activate()
print(json.dumps([*reports, rocm_boost.status(), os.environ.get("MIOPEN_SEARCH_CUTOFF")]))
"""
    done = installation.run(["-S", "-c", program], "gfx1201", path=sysconfig.get_path("purelib"))
    before, cutoff_before, after, cutoff_after = done.json
    assert (before["hook"], cutoff_before) == ("missing", None)
    assert not {"on", "trial"} & {entry["state"] for entry in before["patches"]}
    assert "without -S" in advice(before, "hook")
    assert "rocm_boost.activate()" in advice(before, "hook")
    assert (after["hook"], cutoff_after, advice(after, "hook")) == ("activated", "1", "")


def test_embedded_python_is_told_of_its_path_file(installation, monkeypatch):
    """python/cpython#109309"""
    (installation.root / "python312._pth").touch()
    monkeypatch.setattr(sys, "executable", str(installation.root / "python.exe"))
    monkeypatch.setattr(import_hook, "finder", lambda: None)
    assert "`import site` to" in advice(rocm_boost.status(), "hook")


@pytest.mark.slow
def test_an_unchanged_program_is_boosted_by_real_detection(installation):
    program = """
        import json, torch
        from diffusers.models.attention_dispatch import dispatch_attention_fn

        started_early = torch.cuda.is_initialized()
        torch.cuda.init()
        x = torch.randn(1, 600, 2, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
        heads = x.double().transpose(1, 2)
        expected = ((heads @ heads.mT / 8).softmax(-1) @ heads).transpose(1, 2)
        errors, reports = [], []
        for index in (0, 1):
            torch.Tensor.get_device = lambda _: index
            errors.append((dispatch_attention_fn(x, x, x) - expected).abs().max().item())
            reports.append(__import__("rocm_boost").status())
        print(json.dumps([started_early, errors, reports]))
    """
    variables = {"ROCM_BOOST_SET": no_limits("chunking")}
    started_early, errors, reports = installation.run(program, "gfx1036 gfx1201", variables).json
    assert not started_early
    assert max(errors) < 0.05
    sites = [site(report, "chunking", "diffusers.dispatch") for report in reports]
    assert [entry["calls"] for entry in sites] == [0, 1]
    assert sites[1]["reason"] == "shipped rule for gfx1201"
