"""A machine for `status` to look at: its KFD topology, its packages and its variables."""

import contextlib
import os
from pathlib import Path
from types import SimpleNamespace

import rocm_boost
from rocm_boost import installed
from rocm_boost.hardware import kfd
from rocm_boost.patches import aotriton
from rocm_boost.report import versions
from rocm_boost.report.advice import known_faults, system
from tests import rig
from tests.rig.boost import boosted
from tests.rig.rocm_torch import rocm_torch

CUTOFF = "MIOPEN_SEARCH_CUTOFF"
EXPERIMENTAL = aotriton.VARIABLE
ROCM_SITE = Path(__file__).with_name("rocm_site")
_VERSIONS = {
    "gfx90a": 90010,
    "gfx1030": 100300,
    "gfx1036": 100306,
    "gfx1100": 110000,
    "gfx1101": 110001,
    "gfx1150": 110500,
    "gfx1151": 110501,
    "gfx1200": 120000,
    "gfx1201": 120001,
    "gfx1250": 120500,
}


def write_nodes(folder, *archs):
    """A KFD `nodes` folder: one CPU, then these GPUs. None is a GPU of an old kernel."""
    texts = ["cpu_cores_count 16\nsimd_count 0\ngfx_target_version 0\n"]
    for number, arch in enumerate(archs):
        version = f"gfx_target_version {_VERSIONS[arch]}\n" if arch else ""
        texts.append(f"simd_count 64\n{version}drm_render_minor {128 + number}\n")
    for number, text in enumerate(texts):
        (folder / str(number)).mkdir(parents=True)
        (folder / str(number) / "properties").write_text(text)
    return folder


class Installation:
    def __init__(self, root, monkeypatch):
        self.root, self.setenv = root, monkeypatch.setenv
        self._folders = {}
        self._monkeypatch = monkeypatch
        real_folder, real_has_module = installed.folder, installed.has_module
        monkeypatch.setattr(
            installed,
            "folder",
            lambda name: self._folders[name] if name in self._folders else real_folder(name),
        )
        monkeypatch.setattr(
            installed,
            "has_module",
            lambda name: (
                bool(self._folders[name]) if name in self._folders else real_has_module(name)
            ),
        )
        self.boot("Linux", "6.17.0-35-generic")
        monkeypatch.setattr(kfd, "NODES", root / "nodes")
        monkeypatch.setattr(kfd, "DEV", root / "dev")
        for name in (*versions._OTHER_VARIABLES, *known_faults.variables(system.WINDOWS)):
            monkeypatch.setenv(name, "")  # So that whatever a patch sets is taken back.
            monkeypatch.delenv(name)

    def boot(self, name, release):
        """The system and its release, as `platform` spells them. Only the advice sees them."""
        stand_in = SimpleNamespace(system=lambda: name, release=lambda: release)
        self._monkeypatch.setattr(system, "platform", stand_in)

    def driver_lists(self, *archs):
        write_nodes(kfd.NODES, *archs)
        for path in kfd.device_files(kfd.local()):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()

    def install(self, package, files):
        folder = self._folders[package] = self.root / "packages" / package
        for name, text in {"__init__.py": "", **files}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)

    def uninstall(self, *packages):
        self._folders |= dict.fromkeys(packages)

    def bundle_aotriton(self, version, images=("gfx90a", "gfx11xx", "gfx120x")):
        kernels = {f"lib/aotriton.images/amd-{pack}/__signature__": "" for pack in images}
        self.install("torch", {f"lib/libaotriton_v2.so.{version}": "", **kernels})

    def stand_in_variables(self, cards):
        """Under these, a new process finds a ROCm torch with these cards."""
        return {"STAND_IN_GPUS": cards, "STAND_IN_LOG": str(self.root / "events")}

    def children_see(self, cards):
        for name, value in self.stand_in_variables(cards).items():
            self.setenv(name, value)
        self.setenv("PYTHONPATH", f"{ROCM_SITE}{os.pathsep}{os.environ['PYTHONPATH']}")

    def run(self, program, cards, env=None, path=None, **options):
        """Run a fresh process on a ROCm torch with these cards."""
        first = os.pathsep.join(map(str, filter(None, (ROCM_SITE, path))))
        variables = dict.fromkeys(kfd.VISIBILITY) | self.stand_in_variables(cards)
        return rig.run(program, env=variables | {"PYTHONPATH": first} | (env or {}), **options)

    @property
    def events(self):
        path = self.root / "events"
        return path.read_text().splitlines() if path.exists() else []


@contextlib.contextmanager
def running_on(*cards, started=True, **variables):
    """The package at work on a ROCm torch with these cards."""
    with rocm_torch(*cards, started=started) as machine, boosted(**variables) as boost:
        yield machine, boost


def status_on(*cards, **variables):
    with running_on(*cards, **variables):
        return rocm_boost.status()


def patch(report, name):
    return next(entry for entry in report["patches"] if entry["name"] == name)


def site(report, patch_name, name):
    return next(entry for entry in patch(report, patch_name)["sites"] if entry["name"] == name)


def advice(report, kind):
    """Cause and remedy of all advice of one kind, or an empty string."""
    assert "check-failed" not in {entry["id"] for entry in report["advice"]}
    return " ".join(f"{a['cause']} {a['remedy']}" for a in report["advice"] if a["id"] == kind)
