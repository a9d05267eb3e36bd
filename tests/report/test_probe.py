"""The child that asks torch about the GPUs, and what becomes of it when a driver misbehaves."""

import json
import os
import sys
import time

import pytest

from rocm_boost.hardware import child
from rocm_boost.report import probe
from tests import rig
from tests.rig.installation import advice, patch

pytestmark = pytest.mark.slow

STATUS = ["-m", "rocm_boost", "--json"]

# Quick to import, so that a short time limit can only be spent on the hang.
HANGING_TORCH = """
import os, subprocess, sys, time
from types import SimpleNamespace as Namespace

def properties(index):
    if index == 1:
        helper = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
        with open(os.environ["PIDS"], "w") as file:
            file.write(f"{os.getpid()} {helper.pid}")
        time.sleep(600)
    print("noise from the driver", end="")
    return Namespace(name="Radeon", gcnArchName="gfx1100", multi_processor_count=48)

version = Namespace(__version__="2.11.0", hip="7.1.0")
cuda = Namespace(device_count=lambda: 3, get_device_properties=properties)
"""


def write_torch(folder, source):
    (folder / "torch").mkdir()
    (folder / "torch" / "__init__.py").write_text(source)


def is_alive(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_a_card_whose_fused_attention_does_not_launch_is_not_written_off(installation):
    """ROCm/TheRock#7992"""
    report = json.loads(
        installation.run(STATUS, "gfx1201/no-launch", args=["--timeout", "200"]).stdout
    )
    assert [(gpu["attention"], gpu["error"]) for gpu in report["gpus"]] == [("failed", None)]
    assert "invalid argument. attention-fallback runs" in advice(report, "fused-attention")
    assert not advice(report, "unusable-gpu")
    states = {entry["name"]: entry["state"] for entry in report["patches"]}
    assert (states["attention-fallback"], states["miopen"]) == ("on", "on")


def test_every_card_is_reported_whatever_the_others_do(installation):
    cards = "gfx1101 gfx1100/crash-when-asked gfx1200/crash gfx1201/zeros gfx1102/full"
    done = installation.run(STATUS, cards, args=["--timeout", "200"])
    report = json.loads(done.stdout)
    found = [(gpu["arch"], gpu["attention"], bool(gpu["error"])) for gpu in report["gpus"]]
    assert found == [
        ("gfx1101", "passed", False),
        (None, None, True),
        ("gfx1200", "failed", True),
        ("gfx1201", "wrong", False),
        ("gfx1102", None, False),
    ]
    assert "GPU 2 (gfx1200): attention on it crashed" in advice(report, "unusable-gpu")
    assert "GPU 3 (gfx1201)" in advice(report, "wrong-attention")
    assert done.stderr == ""


def test_a_hung_child_is_killed_with_all_that_it_started(tmp_path, monkeypatch):
    write_torch(tmp_path, HANGING_TORCH)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PIDS", str(tmp_path / "pids"))
    found = probe.ask(any_vendor=False, check=False, seconds=5)
    assert (found.gpus[0].arch, found.gpus[0].error) == ("gfx1100", None)
    assert found.gpus[1].error == "describing it hung for 5 s"
    assert found.gpus[2].arch == "gfx1100"
    pids = (tmp_path / "pids").read_text().split()
    for _ in range(100):
        if any(map(is_alive, pids)):
            time.sleep(0.1)
    assert not any(map(is_alive, pids))


@pytest.mark.parametrize(
    ("source", "finding"),
    [
        ("raise OSError('libamdhip64.so is missing')", "raised OSError: libamdhip64.so is missing"),
        ("import os; os.write(2, b'HSA fault'); os._exit(3)", "crashed (exit status 3): HSA fault"),
    ],
)
def test_a_torch_that_cannot_be_imported_is_a_finding(tmp_path, source, finding):
    write_torch(tmp_path, source)
    report = json.loads(rig.run(STATUS, env={"PYTHONPATH": tmp_path}).stdout)
    assert f"importing torch {finding}" in advice(report, "torch-fails")
    assert patch(report, "chunking")["state"] == "off"


def test_the_probe_runs_no_trial_and_sets_no_variable(installation, boost_home):
    variables = {"ROCM_BOOST_ENABLE": "aotriton", "ROCM_BOOST_HOME": boost_home}
    report = json.loads(
        installation.run(STATUS, "gfx1200", variables, args=["--timeout", "200"]).stdout
    )
    assert report["gpus"][0]["attention"] == "passed"
    assert patch(report, "aotriton")["state"] == "on"
    assert installation.events == ["start", "work on 0, experimental=None"]
    assert os.listdir(boost_home) == []


def test_the_child_imports_nothing_from_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "json.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if os.path.isabs(entry)])
    assert list(child.answers("builtins:range", [2], 60)) == [0, 1]


@pytest.mark.gpu
def test_the_checks_pass_on_a_real_gpu(device):
    found = probe.ask(any_vendor=True, check=True, seconds=120)
    assert (found.failure, found.attention[0]) == (None, "passed")
    check = "rocm_boost.ops.self_check:answer_for_fused_attention"
    assert list(child.answers(check, [f"{device}:0"], 120)) == [True]
