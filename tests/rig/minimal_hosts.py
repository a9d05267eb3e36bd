"""A ROCm torch and a vLLM of a few lines each, for testing the import machinery alone.

They serve Pythons that the real ones are not installed for, and let a test own every line that an
import runs. Their sites are real ones, so the real engine patches them through the real wrapt.
"""

import json
import os
import subprocess
import sys
import textwrap

LEAF = "vllm.ray.ray_env"
NO_TORCH_SITE = {"ROCM_BOOST_DISABLE": "torch.sdpa"}
"""This torch has no dispatcher, which would earn a warning on a card that needs a repair."""
_FILES = {
    "torch/__init__.py": "from torch import cuda, version",
    "torch/version.py": """
        import os
        __version__, hip, cuda = "2.9.0", os.environ.get("MINIMAL_HIP", "7.1") or None, None
    """,
    "torch/cuda.py": """
        import os, threading, types
        lock, queued, started = threading.Lock(), [], False

        def is_initialized():
            return started

        def _lazy_call(callback):
            with lock:
                callback() if started else queued.append(callback)

        def init():
            global started
            with lock:
                for callback in queued:
                    callback()
                started = True

        def device_count():
            return 1

        def get_device_properties(index):
            assert started or lock.locked(), "this would start the GPU"
            return types.SimpleNamespace(gcnArchName=os.environ.get("MINIMAL_CARD", "gfx942"))
    """,
    "vllm/__init__.py": "",
    "vllm/data.txt": "a resource",
    "vllm/ray/__init__.py": "",
    "vllm/ray/ray_env.py": """
        import torch

        def get_env_vars_to_copy():
            return {"VLLM_PORT"}
    """,
    "vllm/utils/__init__.py": "",
    "vllm/utils/mem_utils.py": """
        import contextlib, torch

        @contextlib.contextmanager
        def memory_profiling():
            yield
    """,
    "checks.py": """
        import json, sys

        def layers(function):
            '''How many wrappers of rocm-boost's lie on the function.'''
            below = getattr(function, "__wrapped__", None)
            if below is None:
                return 0
            is_ours = type(function) is type(layers) and hasattr(function, "_self_rocm_boost")
            return is_ours + layers(below)

        def is_patched():
            '''By its effect: our variables are among those that vLLM copies.'''
            return "ROCM_BOOST_HOME" in sys.modules["vllm.ray.ray_env"].get_env_vars_to_copy()

        def say(value):
            print(json.dumps(value))
    """,
}


def clean_environment():
    dropped = ("PYTHON", "ROCM_BOOST_", "PYTEST_", "COVERAGE_", "MIOPEN_", "VIRTUAL_ENV")
    dropped += ("_ROCM_BOOST_",)
    return {name: value for name, value in os.environ.items() if not name.startswith(dropped)}


class MinimalHosts:
    def __init__(self, folder, python=sys.executable):
        self.folder, self.python = folder, python
        self.write(_FILES)

    def write(self, files):
        for name, text in files.items():
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text).lstrip("\n"))

    def start(self, *arguments, env=None):
        variables = {
            **clean_environment(),
            "PYTHONPATH": self.folder,
            "ROCM_BOOST_HOME": self.folder / "home",
            **(env or {}),
        }
        done = subprocess.run(
            [self.python, *arguments],
            env={name: str(value) for name, value in variables.items() if value is not None},
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=120,  # A deadlock ends here.
            check=False,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    def run(self, program, *, options=(), env=None, warnings=0):
        """Returns what the program passed to `say`. Its stderr is then in `self.stderr`."""
        self.write({"program.py": "from checks import *\n" + textwrap.dedent(program)})
        done = self.start(*options, "program.py", env=env)
        self.stderr = done.stderr
        assert len(done.stderr.splitlines()) == warnings, done.stderr
        return json.loads(done.stdout)
