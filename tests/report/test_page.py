"""The first screen: it fits, and leads with what matters on this machine."""

import json
import sys

import pytest

import rocm_boost
from rocm_boost.report import page
from rocm_boost.runs import folder
from tests import rig
from tests.rig.installation import status_on
from tests.runs.test_record import FORMAT_1

SCREEN = 24


@pytest.fixture
def show(capsys, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)

    def show(report, **options):
        page.show({**report, "variables": {"ROCM_BOOST_LOG": "info"}}, **options)
        return capsys.readouterr().out

    return show


@pytest.fixture
def a_day_of_runs(boost_home):
    (boost_home / "runs").mkdir()
    for number in range(8):
        entry = json.loads(FORMAT_1.read_bytes())
        entry |= {"program": f"app{number}.py", "updated": entry["updated"] + number}
        file = folder.file_of(boost_home / "runs", f"{number:016x}", "0" * 8)
        file.write_text(json.dumps(entry))


def words(text):
    return " ".join(text.split())


def test_it_fits_one_screen_with_twice_the_patches(installation, a_day_of_runs, show):
    installation.uninstall("sglang")  # It would add a tip.
    report = status_on("gfx1151")
    report["measured"]["results"] = [{"choice": "gguf", "patch": "gguf", "speedup": 17.0}] * 100
    lines = show({**report, "patches": report["patches"] * 2}).splitlines()
    assert "Measured  100 shape classes, 100 boosted, up to 17.0x for one call" in lines
    assert len(lines) <= SCREEN
    assert max(map(len, lines)) <= 80


def test_the_last_run_comes_first_and_its_saving_is_called_an_estimate(
    installation, a_day_of_runs, show
):
    report = status_on("gfx1151")
    text, full = show(report), show(report, in_full=True)
    headline = text.splitlines()[1]
    assert headline.startswith("Last run  app7.py (")
    assert headline.endswith("saved an estimated 42 s or more")
    for part in ("FAILED: conv3d", "Repaired by wide-heads (4 calls)", "uncounted graph replays"):
        assert part in words(text)
    assert ("app0.py" in text, "app0.py" in full) == (False, True)


def test_patches_are_grouped_by_what_they_do_on_this_card(installation, show, monkeypatch):
    installation.uninstall("vllm", "sglang")
    for name in [name for name in sys.modules if name.partition(".")[0] in ("vllm", "sglang")]:
        monkeypatch.delitem(sys.modules, name)  # An earlier test may have imported them.
    text = words(show(status_on("gfx1100", disable="gguf")))
    assert "Runs none yet" in text
    assert "Repairs wide-heads, attention-fallback, patch-embedding Speed-ups miopen To" in text
    assert "conv3d, rope Disabled gguf Unused" in text
    assert "10 for hosts that are not installed" in text
    assert "tune" not in text
    assert "`rocm-boost tune` may find some" in words(show(status_on("gfx942")))


def test_without_torch_it_says_what_is_missing_and_the_next_step(installation, show):
    installation.driver_lists("gfx1100")
    installation.uninstall("torch")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delitem(sys.modules, "torch")
        report = rocm_boost.status()
    text = show(report)
    assert "because torch is not installed" in text.splitlines()[1]
    assert "Next Install a ROCm build of torch" in words(text)
    assert "gfx1100 (RDNA 3)" in text
    assert [word for word in ("unsupported", "Unused", "Runs") if word in text] == []


def test_a_warning_comes_first_and_is_not_said_twice(installation, show):
    installation.driver_lists("gfx1100")
    lines = show(rocm_boost.status()).splitlines()
    assert [line.split()[0] for line in lines[1:3]] == ["Idle", "Warning"]


def test_the_docs_list_every_key_of_a_run(a_day_of_runs):
    report = rocm_boost.status()
    run, manual = report["runs"][0], (rig.ROOT / "docs" / "runs.md").read_text(encoding="utf-8")
    stored = json.loads(FORMAT_1.read_bytes())
    keys = {*run, *run["patches"][0], *report["record"], *stored, *stored["patches"][0]}
    assert [key for key in keys if f"`{key}`" not in manual] == []
