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
    """Whether the module's `configs` has a file for the layer that is not as it was installed."""
    return _has_changed_file(Path(str(module.__file__)).with_name("configs"), layer)


@functools.cache
def _has_changed_file(folder: Path, layer: str) -> bool:
    import base64
    import hashlib
    from importlib import metadata

    try:
        record = metadata.distribution("vllm").read_text("RECORD") or ""
    except metadata.PackageNotFoundError:
        record = ""

    def is_as_installed(file: Path) -> bool:
        digest = base64.urlsafe_b64encode(hashlib.sha256(file.read_bytes()).digest())
        # RECORD quotes a path with commas in it.
        return f'/{file.name}",sha256={digest.decode().rstrip("=")}' in record

    return not all(map(is_as_installed, folder.glob(f"{layer},device_name=*.json")))
