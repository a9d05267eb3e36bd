"""The command line, its console and the status page."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest

import rocm_boost
from rocm_boost import console
from rocm_boost.cli import main
from rocm_boost.patches import PATCHES
from tests import rig
from tests.rig.installation import patch, write_nodes


@pytest.fixture
def nodes(tmp_path):
    return str(write_nodes(tmp_path / "copy", "gfx1151", None, "gfx90a", "gfx90a"))


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"rocm-boost {rocm_boost.__version__}\n"


def test_the_users_command_reaches_tune_intact(monkeypatch):
    seen = []
    tune = SimpleNamespace(
        add_arguments=lambda parser: parser.add_argument("command", nargs="*"),
        run=lambda arguments: seen.append(arguments.command) or 7,
    )
    monkeypatch.setitem(sys.modules, "rocm_boost.cli.tune", tune)
    command = ["uv", "run", "--", "app.py", "--json", "-h", "", "a b"]
    assert main(["tune", "--", *command]) == 7
    assert main(["tune", "--"]) == 2
    assert seen == [command]


def test_kfd_reports_on_that_machines_cards(nodes):
    command = ["-m", "rocm_boost", "--json", "--kfd", nodes]
    report = json.loads(rig.run(command, env={"HIP_VISIBLE_DEVICES": ""}).stdout)
    cards = [(gpu["arch"], gpu["family"]) for gpu in report["gpus"]]
    assert cards == [("gfx1151", "RDNA 3.5"), (None, None), *[("gfx90a", "CDNA")] * 2]
    assert patch(report, "vision-attention")["state"] == "on"
    assert patch(report, "miopen")["state"] == "off"


@pytest.mark.parametrize("name", ["missing", ".", "file"])
def test_a_bad_kfd_folder_is_named(tmp_path, capsys, name):
    (tmp_path / "file").touch()
    assert main(["status", "--kfd", str(tmp_path / name)]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert str(tmp_path / name) in err


def test_the_docs_list_every_key(installation, nodes, capsys):
    def keys(value):
        if isinstance(value, list):
            return set().union(*map(keys, value))
        return set(value).union(*map(keys, value.values())) if isinstance(value, dict) else set()

    main(["--json", "--kfd", nodes])
    report = {**json.loads(capsys.readouterr().out), "variables": None}
    manual = (rig.ROOT / "docs" / "status.md").read_text(encoding="utf-8")
    assert [key for key in keys(report) if f"`{key}`" not in manual] == []


def test_the_full_page_lists_every_patch_and_prints_outside_text_as_text(nodes):
    hostile = "[red]x[/blue]:smile:\x1b[2J\u4e2d"
    variables = {"PYTHONIOENCODING": "cp1252", "ROCM_BOOST_DISABLE": hostile, "COLUMNS": None}
    page = rig.run(["-m", "rocm_boost", "--all", "--kfd", nodes], env=variables).stdout
    lines = page.splitlines()
    assert r"=[red]x[/blue]:smile:\x1b[2J\u4e2d" in page
    assert page.isascii()
    assert "\x1b" not in page
    assert max(map(len, lines)) <= 80
    assert "GPU 2-3   gfx90a (CDNA)" in page
    assert all(any(line.startswith(f"{p.name} ") for line in lines) for p in PATCHES)


def test_tables_take_no_text_for_markup(capsys):
    from rich.table import Table

    table = Table("name")
    table.add_row("[/x]:smile:\x07")
    console.create().print(table)
    assert r"[/x]:smile:\x07" in capsys.readouterr().out


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_closed_pipe_is_no_error(nodes, form):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "rocm_boost", "--kfd", nodes, *form]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_json_needs_no_torch_no_host_and_no_rich(tmp_path):
    for name in ("platformdirs", "packaging"):
        (tmp_path / name).symlink_to(Path(sysconfig.get_path("purelib"), name))
    path = {"PYTHONPATH": tmp_path, "ROCM_BOOST_HOME": None, "XDG_CACHE_HOME": tmp_path}
    done = rig.run(["-S", "-m", "rocm_boost", "--json"], env=path, card=None)
    report = json.loads(done.stdout)
    assert (report["versions"]["torch"], report["gpus"], done.stderr) == (None, [], "")
    assert {entry["state"] for entry in report["patches"]} == {"unsupported"}
