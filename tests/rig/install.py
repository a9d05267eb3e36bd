"""Puts the older hosts and a small model beside this environment: `python -m tests.rig.install`."""

import shutil
import subprocess
import sys

from tests.rig import small_model
from tests.rig.releases import OLDEST_TRITON, PEFT, RELEASES, TORCHVISION, folder

# What a release needs in its own folder: versions that the environment's would not stand in for.
COMPANIONS = {
    ("peft", PEFT): ["accelerate==1.16.0"],
    ("transformers", "4.57.1"): ["huggingface_hub==0.36.0", "tokenizers==0.22.1"],
    ("sglang", "0.5.12"): [
        "cache_dit==1.3.0",
        "diffusers==0.37.0",
        "httpcore==1.0.9",
        "httpx==0.29.0",
        "huggingface_hub==1.33.0",
        "kernels==0.12.3",
        "opencv-python-headless==5.1.0.95",
        "tokenizers==0.22.2",
        "transformers==5.6.0",
        "trimesh==5.2.5",
    ],
}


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
    # Diffusers and Transformers import these wherever they find them, which would slow every test.
    install("peft", PEFT)
    install("triton", OLDEST_TRITON)
    install("transformers", small_model.TRANSFORMERS)
    small_model.download()
    for host, versions in RELEASES.items():
        for older in versions[:-1]:
            install(host, older)
