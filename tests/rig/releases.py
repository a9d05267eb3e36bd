"""The host releases under test, and where each is installed."""

import sys
from importlib import metadata
from pathlib import Path

# Oldest first. The last of each is in the environment itself; the others lie beside it.
RELEASES = {
    "diffusers": ("0.35.0", "0.43.0"),
    "sglang": ("0.5.12", "1.0.1"),
    "transformers": ("4.57.1", "5.27.1"),
    "vllm": ("0.14.0", "0.26.0", "0.30.0", "0.35.0"),
}
TORCHVISION = "0.28.0"
PEFT = "0.22.0"
OLDEST_TRITON = "3.5.0"


def folder(name, version):
    return Path(sys.prefix, "hosts", f"{name}-{version}")


def paths(hosts):
    """The folders to put on the import path so that these releases are the ones imported."""
    found = []
    for name, version in hosts.items():
        if folder(name, version).is_dir():
            found.append(folder(name, version))
        elif _installed(name) != version:
            raise RuntimeError(f"{name} {version} is not installed: run `make test`")
    return found


def _installed(name):
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
