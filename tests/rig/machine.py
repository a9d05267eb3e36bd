"""The machine that a test sees: its variables, its import path and its card."""

import atexit
import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.rig import releases

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
AITER = HERE / "fake_aiter"
DEFAULT_CARD = "gfx1150"

# Settings that change what a host or this package does, or tie a child to this pytest run.
_NOT_INHERITED = (
    "DIFFUSERS_",
    "HSA_",
    "MIOPEN_",
    "PYTEST_",
    "PYTHONDONTWRITEBYTECODE",  # Without cached bytecode a host takes many times longer to import.
    "PYTHONPATH",
    "RIG_AITER_FAIL",
    "RIG_CARD",
    "ROCM_BOOST_",
    "SGLANG_",
    "TORCH_ROCM_",
    "VLLM_",
    "_ROCM_BOOST_",
)


@functools.cache
def has_gpu():
    """Whether torch can use a GPU. A child is asked, as the answer decides what to set first."""
    if not any(map(os.path.exists, ("/dev/kfd", "/dev/nvidiactl", "/dev/dxg"))) and os.name != "nt":
        return False
    ask = "import torch; raise SystemExit(not torch.cuda.is_available())"
    answer = subprocess.run([sys.executable, "-c", ask], capture_output=True, check=False)
    return answer.returncode == 0


@functools.cache
def _scratch():
    path = tempfile.mkdtemp(prefix="rig")  # Short, since Ray and vLLM put sockets in it.
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return path


def _import_path(hosts, card, aiter):
    path = [HERE / "site", *releases.paths(hosts)]
    if card:
        path.append(HERE / "card")
    if aiter:
        path.append(AITER)
    torchvision = releases.folder("torchvision", releases.TORCHVISION)
    if torchvision.is_dir():
        path.append(torchvision)
    return [*map(str, path), str(ROOT)]


def environment(*, env=None, hosts=None, card=DEFAULT_CARD, aiter=False):
    """The variables for a child process, with a new ROCM_BOOST_HOME and TMPDIR each time.

    env: variables to add. None removes one, and a PYTHONPATH goes in front of the rig's.
    hosts: releases to import in place of the newest, as in {"vllm": "0.30.0"}.
    card: what the hosts detect, or None for no AMD GPU. A real GPU is never disguised.
        rocm_boost itself does not see this card: give it ROCM_BOOST_ARCH.
    aiter: whether the stand-in aiter is installed.
    """
    env = dict(env or {})
    card = None if has_gpu() else card
    path = _import_path(hosts or {}, card, aiter)
    if first := env.pop("PYTHONPATH", None):
        path.insert(0, str(first))
    temporary = tempfile.mkdtemp(prefix="", dir=_scratch())
    variables = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
    variables |= {
        "PYTHONPATH": os.pathsep.join(path),
        "ROCM_BOOST_HOME": tempfile.mkdtemp(prefix="home", dir=_scratch()),
        "TMPDIR": temporary,
        "RIG_CARD": card,
        "OMP_NUM_THREADS": "1",
        "VLLM_LOGGING_STREAM": "ext://sys.stderr",  # Leaves stdout to the script.
    }
    if not has_gpu():
        # vLLM turns Triton off where no driver is active, unless the GPUs look hidden on purpose.
        variables |= {
            "TRITON_INTERPRET": "1",
            "HIP_VISIBLE_DEVICES": "",
            "CUDA_VISIBLE_DEVICES": "",
        }
    return {name: str(value) for name, value in (variables | env).items() if value is not None}


def enter():
    """Make this process what `environment` makes a child, unless it is such a child already."""
    if str(HERE / "site") not in sys.path:
        variables = environment()
        os.environ.clear()
        os.environ.update(variables)
        sys.path[:0] = variables["PYTHONPATH"].split(os.pathsep)
        sys.dont_write_bytecode = False
    # A shell starts a background job with Ctrl-C ignored, and children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    import rig_stand_ins

    rig_stand_ins.install()
