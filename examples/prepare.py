"""Builds the demo's own virtual environment, in the folder given. Needs only Python.

A ROCm torch in the Python that runs this is borrowed. Nothing is ever installed into that Python.
"""

from __future__ import annotations

import os
import site
import subprocess
import sys
import tempfile
from pathlib import Path

from examples.steps import Steps

ROOT = Path(__file__).resolve().parents[1]
DIFFUSERS = "diffusers>=0.35,<0.44"  # The tested releases.
PIP = "pip>=24.1"  # The first that reports a download's progress to a pipe.


def ask(python: str | Path, program: str) -> str:
    # Where rocm-boost is installed, this must stay out of the user's record of runs.
    with tempfile.TemporaryDirectory() as home:
        command, env = [python, "-c", program], os.environ | {"ROCM_BOOST_HOME": home}
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    return done.stdout.strip().rpartition("\n")[2]


def rocm_torch() -> str:
    """The version of this Python's torch if it is a ROCm build, or else nothing."""
    return ask(sys.executable, "import torch; print(torch.version.hip and torch.__version__ or '')")


def lend_packages(python: Path) -> None:
    """Put this Python's packages behind the environment's own, where pip cannot touch them.

    `--system-site-packages` would miss a torch that lives in another virtual environment.
    """
    own = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    lines = [f"import site; site.addsitedir({path!a})" for path in (*own, *site.getsitepackages())]
    # Diffusers imports these if it finds them, and older ones fail beside a newer Diffusers.
    lines.append("import sys; sys.modules.update(transformers=None, peft=None)")
    target = ask(python, "import sysconfig; print(sysconfig.get_path('purelib'))")
    Path(target, "zz_borrowed.pth").write_text("\n".join(lines) + "\n")


def prepare(folder: Path) -> None:
    borrowed, stamp = rocm_torch(), folder / "prepared-for"
    wanted = f"{sys.executable} {sys.version} {borrowed} {ROOT} {DIFFUSERS}"
    if stamp.is_file() and stamp.read_text(encoding="utf-8") == wanted:
        return
    print(f"Installing the demo into {folder}, once")
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    clear = ["--clear"] if (folder / "pyvenv.cfg").is_file() else []
    install = [python, "-u", "-m", "pip", "install", "--no-compile"]
    with Steps(4) as steps:
        steps.run("Making a virtual environment", [sys.executable, "-m", "venv", *clear, folder])
        steps.run("Updating its pip", [*install, PIP])
        install.append("--progress-bar=raw")
        steps.run("Installing Diffusers and rocm-boost", [*install, DIFFUSERS, "--editable", ROOT])
        if borrowed:
            with steps.step(f"Borrowing your torch {borrowed}"):
                lend_packages(python)
        else:
            torch = ["--requirement", ROOT / "tests/requirements/torch.txt"]
            steps.run("Installing torch, which can be a download of 3 GB", [*install, *torch])
    stamp.write_text(wanted, encoding="utf-8")


if __name__ == "__main__":
    (name,) = sys.argv[1:]
    if sys.version_info < (3, 10):  # noqa: UP036 - Nothing has checked the version yet.
        sys.exit("The demo needs Python 3.10 or later. Name one: make demo PYTHON=python3.12")
    if Path(name).resolve() == Path(sys.prefix).resolve():
        sys.exit(f"Run this from outside {name}, which it may have to build again.")
    prepare(Path(name))
