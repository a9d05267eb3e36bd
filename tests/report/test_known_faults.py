"""The table of known faults, through `status` itself. The machines are in `fault_cases.py`."""

import dataclasses
import re
import sys
import textwrap

import pytest
import torch

import rocm_boost
from rocm_boost import installed, report
from rocm_boost.installed import TorchBuild
from rocm_boost.report.advice import known_faults, system
from rocm_boost.report.advice.known_faults import FAULTS
from tests import rig
from tests.report.fault_cases import CASES, EXPANDS, VLLM, WINDOWS, Computer
from tests.rig.boost import boosted
from tests.rig.installation import advice, write_nodes
from tests.rig.rocm_torch import rocm_torch

ROWS = {fault.id: fault for fault in FAULTS}
PACKAGES = ("diffusers", "transformers", "vllm", "sglang", "triton", "aiter", "amdsmi", "torchao")
HEADER = "VC/Tools/MSVC/14.44.35207/include/vcruntime.h"
MANUAL = (rig.ROOT / "docs" / "advice.md").read_text(encoding="utf-8")


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def studio(tmp_path, monkeypatch):
    """Visual Studio's folder, which does not exist yet, with no compiler on the path."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("PROGRAMFILES", str(tmp_path / "Program Files"))
    monkeypatch.setenv("PROGRAMFILES(X86)", str(tmp_path / "Program Files (x86)"))
    return tmp_path / "Program Files (x86)" / "Microsoft Visual Studio"


@pytest.fixture
def set_up(installation, studio, monkeypatch):
    """Gives this machine all that a `Computer` has, but for its cards and torch's build."""

    def set_up(computer):
        monkeypatch.delitem(sys.modules, "aiter.tuned_gemm", raising=False)
        installation.boot(*computer.system)
        installation.uninstall(*PACKAGES)
        for package, files in {**computer.packages, "torch": computer.torch_files}.items():
            installation.install(package, files)
        if computer.aotriton:
            installation.bundle_aotriton(computer.aotriton, computer.images)
        if computer.msvc:
            write(studio / "2022" / "BuildTools" / HEADER)
        for name, value in computer.env.items():
            installation.setenv(name, value)
        for name, value in computer.cudnn.items():
            monkeypatch.setattr(torch.backends.cudnn, name, value)

    return set_up


@pytest.fixture
def status_of(set_up):
    def status_of(computer):
        set_up(computer)
        build = {"hip": computer.hip, "__version__": computer.torch}
        # Switched off, so that no patch sets a variable before the rows read it.
        with rocm_torch(*computer.cards.split(), **build), boosted(disable="miopen,aotriton"):
            return rocm_boost.status()

    return status_of


def machines(kind):
    return [
        pytest.param(name, case.machine._replace(**change), id=f"{name}-{number}")
        for name, case in CASES.items()
        for number, change in enumerate(getattr(case, kind))
    ]


def ids(status):
    return [entry["id"] for entry in status["advice"]]


@pytest.mark.parametrize("name", CASES)
def test_a_machine_with_the_fault_hears_of_it(status_of, name):
    case, fault = CASES[name], ROWS[name]
    status = status_of(case.machine)
    (entry,) = (entry for entry in status["advice"] if entry["id"] == name)
    assert (entry["level"], entry["source"]) == (fault.level, fault.source)
    assert case.says in advice(status, name)
    assert len(textwrap.wrap(advice(status, name), 70)) <= 3  # Beside the page's labels.
    assert case.machine.env.items() <= status["variables"].items()


@pytest.mark.parametrize(("name", "computer"), machines("also"))
def test_so_do_the_others_in_its_range(status_of, name, computer):
    assert advice(status_of(computer), name)


@pytest.mark.parametrize(("name", "computer"), machines("outside"))
def test_a_machine_just_outside_hears_nothing(status_of, name, computer):
    assert not advice(status_of(computer), name)


def test_every_row_has_a_case():
    assert [fault.id for fault in FAULTS] == list(CASES)


@pytest.mark.parametrize("fault", FAULTS, ids=list(ROWS))
def test_every_bound_of_a_row_has_a_machine_outside_it(fault):
    crossed_by = {
        "cards": {"cards"},
        "count": {"cards"},
        "systems": {"system"},
        "versions": {"torch", "hip", "aotriton", "system"},
        "packages": {"packages"},
        "setting": {"env"},
        "when": {"packages", "images", "aotriton", "torch_files", "msvc", "cudnn"},
    }
    changed = set().union(*CASES[fault.id].outside)
    defaults = {field.name: field.default for field in dataclasses.fields(fault)}
    bounds = [name for name in crossed_by if getattr(fault, name) != defaults[name]]
    assert bounds
    assert [name for name in bounds if not changed & crossed_by[name]] == []


@pytest.mark.parametrize("fault", FAULTS, ids=list(ROWS))
def test_the_manual_has_the_row(fault):
    (line,) = re.findall(rf"^\| `{fault.id}`.*", MANUAL, re.MULTILINE)
    assert ("(tip)" in line) == (fault.level == "tip")
    assert set(re.findall(r"https://[^)]+", line)) == {fault.source} - {None}
    facts = [*(fault.versions or ()), *fault.packages]
    facts += fault.cards if len(fault.cards) <= 2 else ()
    facts += fault.systems if len(fault.systems) == 1 else ()
    facts += fault.setting.names[:1] if fault.setting else ()
    assert [fact for fact in filter(None, facts) if fact.lower() not in line.lower()] == []


def test_the_manual_lists_every_id_and_no_other():
    code = "".join(file.read_text("utf-8") for file in (rig.ROOT / "rocm_boost").rglob("*.py"))
    cells = " ".join(re.findall(r"^\| (`[^|]+)\|", MANUAL.partition("## Adding")[0], re.MULTILINE))
    checks = set(re.findall(r'\bAdvice\(\s*"([\w-]+)"', code))
    assert set(re.findall(r"`([\w-]+)`", cells)) - {"id"} == checks | set(ROWS)


@pytest.mark.parametrize(
    "computer",
    [
        Computer("gfx1201 gfx1201", torch="2.13.0+rocm10.0.0", aotriton="0.13.0", packages=VLLM),
        Computer("gfx1151", WINDOWS, "2.12.0+rocm7.14.0", packages={"triton": {}}),
        Computer("gfx942 gfx942", torch="2.12.0+rocm7.2", aotriton="0.11.2", images=("gfx942",)),
    ],
)
def test_a_healthy_machine_gets_no_warning(status_of, computer):
    assert [entry for entry in status_of(computer)["advice"] if entry["level"] != "tip"] == []


TROUBLED = Computer(
    system=("Linux", "7.0.0-28-generic"),
    packages={"vllm": {}},
    env={"PYTORCH_ALLOC_CONF": EXPANDS, "MIOPEN_FIND_MODE": "FAST"},
)


@pytest.mark.parametrize(
    ("cards", "expected"), [((), []), (("gfx1036",), []), (("gfx1201",), ["torch-build"])]
)
def test_without_a_rocm_torch_the_table_is_silent(set_up, installation, cards, expected):
    set_up(TROUBLED)
    installation.driver_lists(*cards)
    status = rocm_boost.status()
    assert [(entry["id"], entry["source"]) for entry in status["advice"]] == [
        (name, None) for name in expected
    ]


@pytest.mark.parametrize("here", [TROUBLED.system, WINDOWS])
def test_another_machines_cards_are_not_judged_by_this_ones_system(set_up, tmp_path, here):
    set_up(TROUBLED._replace(system=here, packages={"triton": {}}, env={}, msvc=False))
    nodes = write_nodes(tmp_path / "copy", "gfx1201", "gfx1201")
    assert ids(report.examine(nodes)) == ["torch-build"]
    with rocm_torch(hip="7.2.53211"):
        assert ids(report.examine(nodes)) == ["fp32-gemm", "rccl-hang"]


def test_a_hidden_card_is_not_counted(set_up, installation):
    set_up(Computer())
    installation.driver_lists("gfx1201", "gfx1201")
    with rocm_torch("gfx1201", "gfx1201", started=False, hip="7.2.53211") as gpus:
        assert "rccl-hang" in ids(rocm_boost.status())
        installation.setenv("HIP_VISIBLE_DEVICES", "1")
        assert "rccl-hang" not in ids(rocm_boost.status())
        assert not gpus.started


def test_a_broken_row_leaves_the_rest(status_of, monkeypatch):
    broken = dataclasses.replace(ROWS["cudnn-benchmark"], when=lambda card: 1 / 0)
    monkeypatch.setattr(known_faults, "FAULTS", (broken, *FAULTS))
    assert ids(status_of(CASES["ubuntu-kernel"].machine)) == ["check-failed", "ubuntu-kernel"]


@pytest.mark.parametrize(("here", "is_shown"), [(WINDOWS, True), (Computer().system, False)])
def test_the_compiler_is_shown_only_where_a_row_reads_it(status_of, here, is_shown):
    assert ("CC" in status_of(Computer(system=here, env={"CC": "gcc"}))["variables"]) == is_shown


@pytest.mark.parametrize(
    ("build", "sdk", "release"),
    [
        (TorchBuild("2.14.0.dev20260811+rocm7.14", "7.14.60850"), None, "7.14"),
        (TorchBuild("2.9.0a0+rocm7.0.0rc20250908", "7.1.0"), None, "7.0.0rc20250908"),
        (TorchBuild("2.12.0+rocm10.1.0a20260812", "7.15.0", "10.1.0"), None, "10.1.0a20260812"),
        (TorchBuild("2.10.0+git8514f05", "7.2.0", "7.12.0"), None, "7.12.0"),
        (TorchBuild("2.9.1+git8907517", "7.2.0"), "7.12.0a20260223", "7.12.0a20260223"),
        (TorchBuild("2.9.0+rocmsdk20251116", "7.1.52802-561cc400e1"), "0.1.dev0", "7.1"),
        (TorchBuild("2.13.0+cu130", cuda="13.0"), "7.14.0", None),
    ],
)
def test_rocms_release_as_builds_spell_it(installation, monkeypatch, tmp_path, build, sdk, release):
    installation.uninstall("_rocm_sdk_core")
    if sdk:
        installation.install("_rocm_sdk_core", {})
        metadata = f"Metadata-Version: 2.1\nName: rocm-sdk-core\nVersion: {sdk}\n"
        write(tmp_path / "site" / f"rocm_sdk_core-{sdk}.dist-info" / "METADATA", metadata)
        monkeypatch.syspath_prepend(tmp_path / "site")
    assert installed.rocm_release(build) == release


def test_the_real_torchs_files_tell_whether_it_has_distributed():
    assert installed.torch_has_distributed() is torch.distributed.is_available()


def test_a_single_module_counts_as_installed(tmp_path, monkeypatch):
    write(tmp_path / "one_file.py")
    (tmp_path / "mere_folder").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert (installed.has_module("one_file"), installed.has_module("mere_folder")) == (True, False)


def test_a_folder_that_an_uninstall_left_empty_holds_no_images(installation):
    installation.bundle_aotriton("0.13.0", ["gfx110x"])
    assert installed.aotriton_has_images("gfx1100")
    next(installation.root.rglob("__signature__")).unlink()
    assert installed.aotriton_has_images("gfx1100") is False


@pytest.mark.parametrize(
    ("vswhere", "found"),
    [("echo '{root}/D/Tools'", True), ("echo '{root}/D/No C++'", False), ("exit 87", None)],
)
def test_visual_studio_on_another_drive(studio, tmp_path, vswhere, found):
    write(tmp_path / "D" / "Tools" / HEADER)
    write(studio / "Installer" / "vswhere.exe", f"#!/bin/sh\n{vswhere.format(root=tmp_path)}\n")
    assert system.has_msvc() is found


def test_a_portable_compiler(studio, tmp_path, monkeypatch):
    monkeypatch.setenv("VCINSTALLDIR", str(tmp_path))
    assert system.has_msvc() is True
    monkeypatch.delenv("VCINSTALLDIR")
    assert system.has_msvc() is False
    write(tmp_path / "bin" / "cl")
    assert system.has_msvc() is True
