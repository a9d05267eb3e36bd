"""Virtual environments, and the two installers."""

import os
import subprocess
import sys

from tests.rig.minimal_hosts import clean_environment
from tests.rig.pythons import UV


def call(*command, cwd=None):
    # With the system's certificates, uv also works behind a proxy or a mirror.
    variables = {"UV_SYSTEM_CERTS": "1", **clean_environment()}
    done = subprocess.run(
        command, cwd=cwd, env=variables, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Venv:
    def __init__(self, folder, python=sys.executable):
        call(*UV, "venv", "--no-project", "--python", python, folder)
        self.folder = folder
        self.scripts = folder / ("Scripts" if os.name == "nt" else "bin")
        self.python = self.scripts / "python"

    def uv(self, action, *arguments):
        call(*UV, "pip", action, "--python", self.python, *arguments, cwd=self.folder)

    def pip(self, action, *arguments):
        pip = [sys.executable, "-m", "pip", "--python", self.python]
        call(*pip, action, *["--yes"] * (action == "uninstall"), *arguments, cwd=self.folder)

    def files(self):
        """Less the bytecode of other packages, which appears as they are used."""
        paths = (path.relative_to(self.folder) for path in self.folder.rglob("*"))
        return {p for p in paths if "__pycache__" not in p.parts or "rocm" in str(p)}
