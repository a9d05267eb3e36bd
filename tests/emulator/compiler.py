"""Compiles launches for AMD GPUs, in a child process.

Without a GPU the tests' own process has TRITON_INTERPRET set, and an interpreted kernel cannot be
compiled. One child serves every test, because importing torch and Triton takes seconds.
"""

import importlib
import os
import pickle
import subprocess
import sys
import traceback
from typing import NamedTuple

import torch

from tests import rig


class Compiled(NamedTuple):
    assembly: str
    types: list
    """Triton's type for each of the launch's arguments."""
    warps: int
    shared_bytes: int
    triton_version: str


class Pointer:
    """All that Triton asks of a tensor when it compiles. The tensor itself may span gigabytes."""

    def __init__(self, tensor):
        self.dtype, self._address = tensor.dtype, tensor.data_ptr()
        self._bytes = tensor.untyped_storage().nbytes()

    def data_ptr(self):
        return self._address

    def ptr_range(self):
        return self._bytes


class Compiler:
    def __init__(self, triton_version=None):
        hosts = {"triton": triton_version} if triton_version else {}
        self._child = subprocess.Popen(
            [sys.executable, "-m", __name__],
            env=rig.environment(env={"TRITON_INTERPRET": None}, hosts=hosts, card=None),
            cwd=rig.ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def compile(self, arch, launch):
        function = launch.kernel.fn
        args = [Pointer(x) if isinstance(x, torch.Tensor) else x for x in launch.args]
        request = (arch, function.__module__, function.__name__, args, launch.options)
        _send(request, self._child.stdin)
        fields, error = pickle.load(self._child.stdout)
        if error:
            raise RuntimeError(f"{function.__name__} did not compile for {arch}:\n{error}")
        return Compiled(*fields)

    def close(self):
        self._child.kill()
        self._child.communicate()


def _send(message, pipe):
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _compile(arch, module, name, args, options):
    import triton

    from benchmarks.amd_compile import amd_target, compile_launch

    kernel = getattr(importlib.import_module(module), name)
    result = compile_launch(amd_target(arch), kernel, args, options)
    types, metadata = list(result.src.signature.values()), result.metadata
    return result.asm["amdgcn"], types, metadata.num_warps, metadata.shared, triton.__version__


def _serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the compiler prints must not get among the replies.
    while sys.stdin.buffer.peek(1):
        request = pickle.load(sys.stdin.buffer)
        try:
            _send((_compile(*request), None), replies)
        except Exception:
            _send((None, traceback.format_exc()), replies)


if __name__ == "__main__":
    _serve()
