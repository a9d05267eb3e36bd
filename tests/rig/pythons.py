"""Finds other Pythons on this machine, or installs them beside the test environment."""

import functools
import re
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

OLDEST = (3, 10)
UV = [sys.executable, "-m", "uv"]
_OWN = Path(sys.prefix, "pythons")


def _output(*command):
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError:
        return ""
    return done.stdout.strip() if done.returncode == 0 else ""


def _found():
    paths = [shutil.which(f"python3.{minor}") for minor in range(OLDEST[1], 30)]
    if pyenv := _output("pyenv", "root"):
        paths += Path(pyenv).glob("versions/3.[1-9][0-9].*/bin/python")
    paths += [*_OWN.glob("*/bin/python3"), *_OWN.glob("*/python.exe"), sys.executable]
    # Each is asked: a pyenv shim is on PATH whether or not it works.
    answers = ((_output(path, "-V"), str(path)) for path in paths if path)
    versions = ((re.match(r"Python (\d+)\.(\d+)", answer), path) for answer, path in answers)
    return {(int(found[1]), int(found[2])): path for found, path in versions if found}


def _install(version=None):
    """Without a version, the newest that the installer offers."""
    if shutil.which("micromamba"):
        create = ["micromamba", "create", "-qy", "-c", "conda-forge", "--no-rc"]
        package = f"python={version}" if version else "python"
        _output(*create, "-p", _OWN / f"conda-{version or 'newest'}", package)
    else:
        _output(*UV, "python", "install", "--no-bin", "--install-dir", _OWN, version or "3")


@functools.cache
def oldest_and_newest():
    _OWN.mkdir(exist_ok=True)
    with FileLock(_OWN / "lock"):
        if not (tried := _OWN / "tried-newest").exists():
            _install()
            tried.touch()
        found = _found()
        if OLDEST not in found:
            _install("{}.{}".format(*OLDEST))
            found = _found()
    assert OLDEST in found, "Python 3.10 is needed: put it on PATH, or install micromamba"
    return {"oldest": found[OLDEST], "newest": found[max(found)]}
