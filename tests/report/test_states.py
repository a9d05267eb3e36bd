"""What `rocm_boost.status()` says of each patch and site, at each stage of a process."""

import os

import pytest

import rocm_boost
from rocm_boost import installed
from rocm_boost.hardware import devices
from rocm_boost.state import process
from rocm_boost.tuning import store
from rocm_boost.tuning.results import STOCK, Candidate, Key, Result, Stack, Timing
from rocm_boost.verdicts import PREDICTED
from tests import rig
from tests.rig.installation import CUTOFF, patch, running_on, site, status_on

pytestmark = pytest.mark.usefixtures("installation")


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ("gfx1151", {"vision-attention": "on", "wide-heads": "on", "kv-layout": "on"}),
        ("gfx1100", {"vision-attention": "off", "wide-heads": "on", "chunking": "trial"}),
        ("gfx1201", {"wide-heads": "off", "chunking": "on", "kv-layout": "trial"}),
        ("gfx1171", {"wide-heads": "on", "chunking": "trial", "prefill-tile": "trial"}),
        ("gfx1151", {"paged-attention": "trial", "awq": "trial", "moe-tile": "on"}),
        ("gfx1201", {"paged-attention": "trial", "dequant-gemm": "trial", "moe-tile": "trial"}),
        ("gfx1030", {"attention-fallback": "on", "wide-heads": "off", "chunking": "off"}),
        ("gfx942", {"wide-heads": "off", "chunking": "off", "attention-kernel": "off"}),
    ],
)
def test_gates(card, expected):
    report = status_on(card)
    assert {name: patch(report, name)["state"] for name in expected} == expected


def test_settings_decide_before_gates():
    report = status_on("gfx1100", disable="wide-heads,trial", enable="kv-layout")
    states = [patch(report, name)["state"] for name in ("wide-heads", "kv-layout", "chunking")]
    assert states == ["disabled", "on", "off"]
    assert site(report, "wide-heads", "diffusers.direct")["state"] == "disabled"
    assert patch(report, "chunking")["kill_switch"] == "ROCM_BOOST_DISABLE=chunking"


@pytest.mark.parametrize(
    ("vllm", "encoder", "w4a16"),
    [("0.14.0", "on", "unsupported"), ("0.30.0", "on", "on"), ("0.35.0", "trial", "on")],
)
@pytest.mark.slow
def test_predictions_go_by_the_installed_files(vllm, encoder, w4a16):
    done = rig.run(
        "import json, sys, rocm_boost\n"
        "print(json.dumps([rocm_boost.status(), sorted(sys.modules)]))",
        hosts={"vllm": vllm},
        env={"ROCM_BOOST_ARCH": "gfx1150"},
    )
    report, modules = done.json
    found = site(report, "prefill-tile", "vllm.encoder-prefill")
    assert (found["state"], patch(report, "w4a16-tile")["state"]) == (encoder, w4a16)
    assert "predicted" in found["reason"]
    of_4_bits = "unsupported" if w4a16 == "unsupported" else "trial"
    assert {patch(report, name)["state"] for name in ("awq", "dequant-gemm")} == {of_4_bits}
    assert {patch(report, name)["state"] for name in ("paged-attention", "moe-tile")} == {"trial"}
    assert {"name": "vllm", "version": vllm, "tested": True} in report["hosts"]
    assert not {"torch", "wrapt", "rich", "vllm", "diffusers", "sglang"} & set(modules)


@pytest.mark.parametrize(
    ("card", "name", "place"),
    [
        ("gfx1151", "prefill-tile", "vllm.encoder-prefill"),
        ("gfx1151", "prefill-tile", "vllm.text-prefill"),
        ("gfx1100", "unified-tile", "vllm.unified"),
        ("gfx1201", "w4a16-tile", "vllm.w4a16"),
    ],
)
def test_a_tuned_launch_is_upstream_only_where_no_trial_runs(card, name, place):
    found = site(status_on(card), name, place)
    assert (found["state"], "tuned launch" in found["reason"]) == ("trial", True)
    assert site(status_on(card, disable="trial"), name, place)["state"] == "upstream"


@pytest.mark.parametrize("name", ["awq", "w4a16-tile", "dequant-gemm"])
def test_tune_is_not_suggested_where_the_host_sends_no_calls(name):
    report = status_on("gfx1030")
    assert "gfx11 and gfx12" in patch(report, name)["reason"]
    assert "`tune` may find one" in patch(report, "paged-attention")["reason"]


@pytest.mark.parametrize("card", ["gfx1100", "gfx1151"])  # Each has another default backend.
def test_a_patch_that_is_off_gives_the_reason_of_the_site_in_use(card):
    found = patch(status_on(card, disable="trial"), "paged-attention")
    assert (found["state"], "trials are disabled" in found["reason"]) == ("off", True)
    assert sum("vLLM's default here" in each["reason"] for each in found["sites"]) == 1


def test_batch_invariant_mode_promises_no_trial(installation):
    installation.setenv("VLLM_BATCH_INVARIANT", "1")
    report = status_on("gfx1151")
    assert "trial" not in {entry["state"] for entry in report["patches"]}
    assert "batch-invariant" in patch(report, "paged-attention")["reason"]
    assert patch(report, "vision-attention")["state"] == "on"


@pytest.mark.parametrize("name", ["sglang-attention", "sglang-rmsnorm"])
def test_sglangs_repairs_are_for_radeons(name, installation):
    def verdict(card, **variables):
        found = patch(status_on(card, **variables), name)
        return found["state"], found["reason"].removesuffix(PREDICTED)

    assert verdict("gfx1030") == ("on", "known fault on gfx1030")
    assert verdict("gfx90a", enable=name) == ("on", "ROCM_BOOST_ENABLE names it")
    state, reason = verdict("gfx90a")
    assert (state, reason.startswith("applies only on RDNA")) == ("off", True)
    installation.install("sglang", {"srt/server_args.py": "", "srt/layers/layernorm.py": ""})
    with running_on("gfx1030"):
        process.sites.clear()  # The real SGLang may have been imported by another test.
        assert patch(rocm_boost.status(), name)["state"] == "unsupported"


def test_sglangs_rmsnorm_is_off_where_it_works(installation):
    def reason():
        found = patch(status_on("gfx1151"), "sglang-rmsnorm")
        assert found["state"] == "off"
        return found["reason"]

    fork = "def fused_add_rms_norm(out, x, residual_out, residual, weight, epsilon): ..."
    installation.install("vllm", {"_custom_ops.py": fork})
    assert "does not have the fault" in reason()
    installation.uninstall("vllm")
    assert "only where vLLM is installed" in reason()
    installation.setenv("SGLANG_USE_AITER", "1")
    assert "SGLANG_USE_AITER is set" in reason()


def test_a_missing_host_is_unsupported(installation):
    installation.uninstall("sglang")
    found = patch(rocm_boost.status(), "gemm")
    assert (found["state"], found["reason"]) == ("unsupported", "needs sglang")


@pytest.mark.parametrize(("stock_ms", "state"), [(3.0, "on"), (1.0, "off")])
def test_trial_and_then_what_was_measured(installation, stock_ms, state):
    installation.driver_lists("gfx1100")
    way = Candidate.of("chunking", {"rows": 512})
    timings = (Timing(STOCK, "timed", stock_ms), Timing(way, "timed", 2.0))

    def chunking(report):
        return site(report, "chunking", "diffusers.dispatch")["state"]

    with running_on("gfx1100"):
        assert chunking(rocm_boost.status()) == "trial"
        key = Key(
            Stack.of(devices.get(0), installed.releases("diffusers")),
            "diffusers.dispatch",
            "bfloat16",
            "long",
        )
        store.current().put(Result(key, way if state == "on" else STOCK, timings))
    for started in (True, False):
        report = status_on("gfx1100", started=started)
        assert chunking(report) == state
        assert [r["speedup"] for r in report["measured"]["results"]] == [max(1, stock_ms / 2)]
    assert chunking(status_on("gfx1101")) == "trial"
    assert chunking(status_on("gfx1100", arch="gfx1100")) == "trial"


def test_before_the_gpu_starts_the_driver_is_asked(installation):
    installation.driver_lists("gfx90a", "gfx1201")
    installation.setenv("HIP_VISIBLE_DEVICES", "1")
    with running_on("gfx1201", started=False) as (machine, _):
        report = rocm_boost.status()
        assert not machine.started
    assert [(gpu["arch"], gpu["source"]) for gpu in report["gpus"]] == [("gfx1201", "kfd")]
    assert patch(report, "miopen")["state"] == "on"


@pytest.mark.slow
def test_without_kfd_a_child_is_asked(installation):
    installation.children_see("gfx1151")
    with running_on("gfx1151", started=False) as (machine, _):
        assert [gpu["arch"] for gpu in rocm_boost.status()["gpus"]] == ["gfx1151"]
        assert not machine.started
    assert installation.events == ["start"]


def test_asking_switches_nothing_on(installation):
    installation.setenv("ROCM_BOOST_ENABLE", "miopen")
    installation.setenv("ROCM_BOOST_DISABLE", "gemm")
    report = rocm_boost.status()
    assert patch(report, "gemm")["state"] == "disabled"
    assert patch(report, "miopen")["state"] == "off"
    assert "not a ROCm one" in patch(report, "miopen")["reason"]
    assert (process.sites, process.variables) == ({}, {})
    assert not process.is_running
    assert CUTOFF not in os.environ


def test_after_deactivate():
    program = """
        import json, rocm_boost

        reports = []
        for step in (rocm_boost.deactivate, rocm_boost.activate):
            step()
            reports.append(rocm_boost.status())
        print(json.dumps(reports))
    """
    after, again = rig.run(program, env={"ROCM_BOOST_ARCH": "gfx1151"}).json
    assert after["hook"] == "deactivated"
    assert {(entry["state"], entry["reason"]) for entry in after["patches"]} == {
        ("disabled", "rocm_boost.deactivate() was called")
    }
    assert patch(again, "chunking")["state"] == "on"
