"""An emulated card: the package's public calls, on CPU tensors, executed as that card's code."""

import contextlib
import ctypes
import functools
import re
import struct
import sys
from collections import Counter
from unittest import mock

import numpy as np
import torch

from rocm_boost.hardware import architectures
from rocm_boost.ops import launch as launching
from tests.emulator.kernel import Kernel

_FORMATS = {"i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f"}
_decoded = functools.lru_cache(4)(Kernel)


class Card:
    def __init__(self, arch, compiler, edit=lambda assembly: assembly):
        """`edit` may change the assembly before it is executed."""
        self.arch, self.family = arch, architectures.family(arch)
        self._compiler, self._edit = compiler, edit
        self.launched = {}
        """The latest compilation of each kernel, by name."""
        self.executed = Counter()
        """How often the latest call executed each opcode."""

    def call(self, function):
        self.executed = Counter()
        with contextlib.ExitStack() as stack:
            for owner, name, stand_in in self._stand_ins():
                stack.enter_context(mock.patch.object(owner, name, stand_in))
            # This mode fills new tensors with NaN. Freed memory may hold an earlier right answer.
            stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
            torch.set_deterministic_debug_mode("warn")
            return function()

    def _stand_ins(self):
        yield launching.Launch, "run", lambda launch, _device: self._run(launch)
        yield launching, "_INTERPRETED", True  # So that CPU tensors pass, even beside a GPU.
        for name, module in list(sys.modules.items()):
            if name.startswith("rocm_boost.ops.") and hasattr(module, "kernel_target"):
                yield module, "kernel_target", lambda _device: self.family

    def _run(self, launch):
        compiled = self._compiler.compile(self.arch, launch)
        self.launched[launch.kernel.fn.__name__] = compiled
        tensors = [x for x in launch.args if isinstance(x, torch.Tensor) and x.numel()]
        self.executed += _decoded(self._edit(compiled.assembly)).run(
            launch.programs,
            compiled.warps,
            compiled.shared_bytes,
            _pack_arguments(compiled, launch.args),
            [_region(tensor) for tensor in tensors],
        )


def _pack_arguments(compiled, args):
    """As Triton's launcher does: all but the constants, aligned, then two null scratch pointers."""
    # A constant that is a tuple has a tuple for its type.
    pairs = zip(compiled.types, args, strict=True)
    passed = [(kind, x) for kind, x in pairs if isinstance(kind, str) and kind != "constexpr"]
    packed, offsets = b"", []
    for kind, value in [*passed, ("u64", 0), ("u64", 0)]:
        if kind.startswith("*"):
            item = struct.pack("Q", value.data_ptr())
        else:
            item = struct.pack(_FORMATS[kind], value)
        packed += bytes(-len(packed) % len(item))
        offsets.append(len(packed))
        packed += item
    declared = [int(offset) for offset in re.findall(r"\.offset: +(\d+)", compiled.assembly)]
    assert offsets == declared[: len(offsets)], "the kernel expects its arguments elsewhere"
    return packed


def _region(tensor):
    """A tensor's address, and its own bytes from its first element to its last."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    buffer = (ctypes.c_char * ((last + 1) * tensor.element_size())).from_address(tensor.data_ptr())
    return tensor.data_ptr(), np.frombuffer(buffer, np.uint8)
