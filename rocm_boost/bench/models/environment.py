"""The variables that a worker starts with."""

from __future__ import annotations

import os
from pathlib import Path

from rocm_boost import settings

OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "TRANSFORMERS_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # Otherwise vLLM looks for a route to the internet.
    "VLLM_NO_USAGE_STATS": "1",
}
_FOLDERS = (
    "ROCM_BOOST_HOME",
    # A kernel or a search result that one side left must not shorten the other's first run.
    "AMD_COMGR_CACHE_DIR",  # ROCm's compiler, through which MIOpen builds its kernels.
    "MIOPEN_CUSTOM_CACHE_DIR",
    "MIOPEN_USER_DB_PATH",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "VLLM_CACHE_ROOT",
    # A worker that is killed cleans nothing up.
    "TMPDIR",
)
_VISIBLE = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


def variables(folder: Path, *, is_boosted: bool, gpu: int = 0) -> dict[str, str]:
    """The user's own, but offline, and with an empty store and empty caches in `folder`."""
    found = {**os.environ, **OFFLINE, **_only_visible(gpu)}
    found.pop(settings.TUNING, None)
    if not is_boosted:
        found["ROCM_BOOST_DISABLE"] = "all"
    for number, name in enumerate(_FOLDERS):
        path = folder / str(number)  # Short, since hosts put sockets there.
        path.mkdir(parents=True)
        found[name] = str(path)
    return found | dict.fromkeys(("TEMP", "TMP"), found["TMPDIR"])  # As Windows names it.


def _only_visible(gpu: int) -> dict[str, str]:
    """vLLM takes the first GPU that it sees, and wants both variables to agree."""
    if gpu <= 0:
        return {}
    listed = next(filter(None, map(os.environ.get, _VISIBLE)), None)
    return dict.fromkeys(_VISIBLE, listed.split(",")[gpu].strip() if listed else str(gpu))
