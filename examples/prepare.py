"""Builds the demo's own virtual environment, in the folder given. Needs only Python.

A ROCm torch in the Python that runs this is borrowed. Nothing is ever installed into that Python.
"""

from __future__ import annotations

import os
import site
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DIFFUSERS = "diffusers>=0.41,<0.44"  # From the first with Qwen-Image-2.1 to the newest tested.


def ask(python: str | Path, program: str) -> str:
    done = subprocess.run([python, "-c", program], capture_output=True, text=True, check=False)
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
    source = f"your torch {borrowed}" if borrowed else "a torch of its own"
    print(f"Installing the demo into {folder}, with {source}.", flush=True)
    is_environment = (folder / "pyvenv.cfg").is_file()
    venv.create(folder, clear=is_environment, symlinks=os.name != "nt", with_pip=True)
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    torch = [] if borrowed else ["--requirement", str(ROOT / "tests/requirements/torch.txt")]
    install = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
    if subprocess.call([*install, *torch, DIFFUSERS, "--editable", ROOT]):
        sys.exit("pip could not install the demo.")
    if borrowed:
        lend_packages(python)
    stamp.write_text(wanted, encoding="utf-8")


if __name__ == "__main__":
    (name,) = sys.argv[1:]
    if Path(name).resolve() == Path(sys.prefix).resolve():
        sys.exit(f"Run this from outside {name}, which it may have to build again.")
    prepare(Path(name))
