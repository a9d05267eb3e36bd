"""vLLM's files of tuned tiles. Those that it ships are raced. Those of the user's are obeyed."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from types import ModuleType

USERS_FILE = "you have given vLLM a config file for this layer"
_FOLDER = "VLLM_TUNED_CONFIG_FOLDER"


def users_moe_folder() -> str | None:
    folder = os.environ.get(_FOLDER)
    # LoRA's and Mamba's files go there too.
    has_configs = folder is not None and any(Path(folder).glob("E=*.json"))
    return f"{_FOLDER} holds your own MoE configs" if has_configs else None


def has_users_file(module: ModuleType, layer: str) -> bool:
    """Whether the module's `configs` has a file for the layer that was not installed with it."""
    return _has_added_file(Path(str(module.__file__)).with_name("configs"), layer)


@functools.cache
def _has_added_file(folder: Path, layer: str) -> bool:
    from importlib import metadata

    try:
        installed = metadata.distribution("vllm").read_text("RECORD") or ""
    except metadata.PackageNotFoundError:
        installed = ""
    return any(file.name not in installed for file in folder.glob(f"{layer},device_name=*.json"))
