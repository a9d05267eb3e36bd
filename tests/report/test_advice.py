"""Each warning and tip, firing and silent. The table's are in `test_known_faults.py`."""

import os
import sys

import pytest

import rocm_boost
from rocm_boost import _hook, installed
from rocm_boost.hardware import devices
from rocm_boost.report.advice import gpus
from rocm_boost.state import process
from rocm_boost.tuning import conditions, store
from rocm_boost.tuning.results import Candidate, Key, Result, Stack, Timing
from tests.rig.installation import CUTOFF, advice, running_on, status_on

pytestmark = pytest.mark.usefixtures("installation")


@pytest.mark.parametrize("card", ["gfx1100", "gfx1151", "gfx1201", "gfx90a", "gfx1250", "gfx1036"])
def test_a_healthy_machine_gets_none(installation, card):
    installation.driver_lists(card)
    installation.bundle_aotriton("0.12.0")
    installation.uninstall("sglang")
    installation.setenv("GPU_MAX_HW_QUEUES", "1")
    assert status_on(card)["advice"] == []


def test_a_machine_without_an_amd_gpu_gets_none():
    assert rocm_boost.status()["advice"] == []


@pytest.mark.parametrize(
    ("kind", "name", "bad", "good", "mention"),
    [
        ("override", "HSA_OVERRIDE_GFX_VERSION", "11.0.0", "9.0.10", "gfx90a off as a gfx1100"),
        ("override", "HSA_OVERRIDE_GFX_VERSION", "gfx90a", "9.0.10", "no version"),
        ("variable", "ROCM_BOOST_DISABLE", "chunkin", "gemm", "nearest: chunking"),
    ],
)
def test_variables(installation, kind, name, bad, good, mention):
    installation.driver_lists("gfx90a")
    installation.setenv(name, bad)
    assert mention in advice(status_on("gfx90a"), kind)
    installation.setenv(name, good)
    assert status_on("gfx90a")["advice"] == []


@pytest.mark.parametrize(("card", "fires"), [("gfx1100", True), ("gfx1036", False)])
def test_a_torch_that_is_no_rocm_build(installation, card, fires):
    installation.driver_lists(card)
    assert ("Install a ROCm build" in advice(rocm_boost.status(), "torch-build")) == fires


@pytest.mark.parametrize("denied", ["kfd", "renderD128"])
def test_no_permission_is_named_as_the_only_cause(installation, monkeypatch, denied):
    installation.driver_lists("gfx90a")
    monkeypatch.setattr(os, "access", lambda path, _: os.path.basename(path) != denied)
    report = status_on()
    assert [entry["id"] for entry in report["advice"]] == ["permission"]
    assert denied in advice(report, "permission")
    assert "usermod" in advice(report, "permission")


def test_a_container_without_the_device(installation):
    installation.driver_lists("gfx90a")
    (installation.root / "dev" / "kfd").unlink()
    assert "--device /dev/kfd" in advice(status_on(), "permission")


def test_torch_sees_no_gpu(installation):
    installation.driver_lists("gfx90a")
    assert "supports your card" in advice(status_on(), "no-gpu")
    installation.setenv("HIP_VISIBLE_DEVICES", "1")
    assert "HIP_VISIBLE_DEVICES='1'" in advice(status_on(), "no-gpu")


def test_hiding_a_gpu_counts_within_the_users_list(installation):
    installation.setenv("HIP_VISIBLE_DEVICES", "2,3")
    assert "HIP_VISIBLE_DEVICES=3." in advice(status_on("gfx1036", "gfx1201"), "display-gpu")


def test_sglangs_attention_where_we_do_not_repair_it(installation):
    def tip(card, **variables):
        return advice(status_on(card, **variables), "sglang-attention")

    assert not tip("gfx1100")
    assert not tip("gfx1250", disable="sglang-attention")
    assert "--attention-backend triton" in tip("gfx1100", disable="sglang-attention")
    installation.install("sglang", {"srt/server_args.py": ""})
    assert "--attention-backend triton" in tip("gfx1100")


def test_sglang_without_the_aiter_that_it_imports(installation):
    installation.uninstall("aiter")
    assert "amd-aiter" in advice(status_on("gfx1100"), "sglang-needs-aiter")
    installation.install("aiter", {"tuned_gemm.py": ""})
    assert not advice(status_on("gfx1100"), "sglang-needs-aiter")
    installation.uninstall("aiter")
    module = "srt/layers/quantization/quark_int4fp8_moe.py"
    installation.install("sglang", {module: "if _use_aiter:\n    from aiter import ops\n"})
    assert not advice(status_on("gfx1100"), "sglang-needs-aiter")


def test_the_unrelated_aiter(installation, monkeypatch):
    monkeypatch.delitem(sys.modules, "aiter.tuned_gemm", raising=False)
    installation.install("aiter", {"gated_aiter.py": ""})
    report = status_on("gfx1250")
    assert "amd-aiter" in advice(report, "wrong-aiter")
    assert report["versions"]["aiter"] is None
    assert not advice(rocm_boost.status(), "wrong-aiter")


def test_a_repair_that_cannot_be_applied(installation):
    installation.install("diffusers", {"models/attention_dispatch.py": ""})
    with running_on("gfx1100"):
        process.sites.clear()  # The real Diffusers may have been imported by another test.
        assert "wide-heads cannot patch diffusers" in advice(rocm_boost.status(), "repair-missed")
    assert not advice(status_on("gfx1201"), "repair-missed")


def test_a_patch_that_failed():
    with running_on("gfx1201"):
        process.tally("chunking", "diffusers.direct").failure = "RuntimeError: no luck"
        assert "no luck" in advice(rocm_boost.status(), "patch-failed")


def test_a_hook_that_gave_up(monkeypatch):
    monkeypatch.setattr(_hook._FINDER, "active", False)
    monkeypatch.setattr(_hook._FINDER, "failure", "ImportError: wrapt")
    report = rocm_boost.status()
    assert report["hook"] == "failed"
    assert "ImportError: wrapt" in advice(report, "hook")


def test_an_unreadable_store_is_named_and_left_alone(boost_home):
    path = boost_home / "results.json"
    path.write_text("{")
    assert str(path) in advice(status_on("gfx1201"), "store")
    assert path.read_text() == "{"


@pytest.mark.parametrize(
    ("outcome", "is_locked", "fires"),
    [("crashed", True, True), ("running", False, True), ("running", True, False)],
)
def test_a_candidate_that_took_a_process_down(outcome, is_locked, fires):
    with running_on("gfx1201"):
        card = devices.get(0)
        key = Key(
            Stack.of(card, installed.releases("diffusers")),
            "diffusers.dispatch",
            "bfloat16",
            "long",
        )
        store.current().put(
            Result(key, None, (Timing(Candidate.of("chunking", {"rows": 9}), outcome),))
        )
        report = rocm_boost.status()
        if is_locked:
            with conditions.sole_use(card):
                report = rocm_boost.status()
    assert ("chunking (rows=9)" in advice(report, "crashed")) == fires


def test_a_broken_check_leaves_the_rest(installation, monkeypatch):
    monkeypatch.setattr(gpus, "CHECKS", (lambda _: 1 / 0, *gpus.CHECKS))
    installation.setenv(CUTOFF, "")
    found = [entry["id"] for entry in status_on("gfx90a")["advice"]]
    assert found == ["check-failed", "miopen-cutoff"]


def test_a_store_that_cannot_be_written_is_named(boost_home):
    path = boost_home / "results" / "any.json"
    path.parent.mkdir()
    path.write_text('{"format": 2, "results": []}')
    path.chmod(0o444)
    assert "read-only" in advice(status_on("gfx1201"), "store")
