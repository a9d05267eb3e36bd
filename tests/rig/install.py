"""Installs the older hosts beside this environment: `python -m tests.rig.install`."""

import shutil
import subprocess
import sys

from tests.rig.releases import RELEASES, TORCHVISION, folder

# Releases that refuse the environment's own versions of these.
COMPANIONS = {("transformers", "4.57.1"): ["huggingface_hub==0.36.0", "tokenizers==0.22.1"]}


def install(name, version):
    target = folder(name, version)
    if target.is_dir():
        return
    # Renamed at the end, so that an interrupted install is not taken for a finished one.
    partial = target.with_name(f"{target.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    uv = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable, "--no-deps"]
    packages = [f"{name}=={version}", *COMPANIONS.get((name, version), ())]
    subprocess.run([*uv, "--target", partial, *packages], check=True)
    partial.rename(target)


if __name__ == "__main__":
    # SGLang needs torchvision, which breaks other hosts' imports wherever the rig is not active.
    install("torchvision", TORCHVISION)
    for host, versions in RELEASES.items():
        for older in versions[:-1]:
            install(host, older)
