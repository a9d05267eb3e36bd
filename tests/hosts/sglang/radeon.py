"""What SGLang asks of a card and its libraries, beyond `rig/rocm_site`. Import it first."""

import os
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest import mock

import rig_stand_ins
import torch

MEMORY_MIB = 32 * 2**10
CARDS = [os.environ["RIG_CARD"]]


def _properties(index):
    card = vars(rig_stand_ins.card_properties())
    return SimpleNamespace(**card | {"gcnArchName": CARDS[index]})


class CompiledPackages:
    """Any name can be imported from them, and none can be called."""

    NAMES = ("sgl_kernel", "aiter")  # On ROCm, SGLang imports aiter even if it is not to use it.

    def find_spec(self, name, path=None, target=None):
        is_ours = name.partition(".")[0] in self.NAMES
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def attribute(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return mock.Mock(side_effect=AssertionError(f"{module.__name__}.{name} was called"))

        module.__getattr__ = attribute


sys.meta_path.append(CompiledPackages())
torch.cuda.is_available = lambda: True
torch.cuda.device_count = lambda: len(CARDS)
torch.cuda._get_device_properties = _properties
torch._C._cuda_getDevice = lambda: 0
