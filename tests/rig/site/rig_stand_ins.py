"""What the hosts need in order to run their ROCm code on a CPU, applied as each is imported.

Nothing is imported early, and torch itself is never made to look like a ROCm build: tests of
start-up cost and of device detection must see the truth.
"""

import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from types import SimpleNamespace

import rig_int4_ops
import rig_interpreter_speed


class Overlay:
    """An object seen with a few attributes replaced."""

    def __init__(self, real, **replaced):
        vars(self).update(replaced, _real=real)

    def __getattr__(self, name):
        return getattr(self._real, name)


def card_properties(*_):
    arch = os.environ["RIG_CARD"]
    return SimpleNamespace(
        name="Stand-in Radeon",
        gcnArchName=arch,
        major=int(arch[3:-2]),
        minor=int(arch[-2], 16),
        multi_processor_count=16,
        total_memory=32 * 2**30,
        warp_size=64 if arch.startswith("gfx9") else 32,
    )


def card_capability(*_):
    card = card_properties()
    return card.major, card.minor


def show_card_to_vllm(module):
    """vLLM asks torch about the card as well as amdsmi. Only its platform module is answered."""
    cuda = Overlay(
        module.torch.cuda,
        get_device_properties=card_properties,
        get_device_capability=card_capability,
    )
    module.torch = Overlay(module.torch, cuda=cuda)


def show_card_to_sglang(module):
    """SGLang's prefill launcher picks its tile from torch's build and the card's generation."""
    module._is_hip = True
    module.CUDA_CAPABILITY = card_capability()
    if hasattr(module, "current_arch"):
        module.current_arch = lambda: SimpleNamespace(props=card_properties())


def declare_torchvision_ops(_module):
    """PyPI's torchvision cannot load its library beside a CPU torch, yet registers these ops."""
    import torch

    if torch._C._has_cuda:  # Not `torch.version.hip`, which a test may have set.
        return
    for name in ("nms", "qnms"):
        if not hasattr(torch.ops.torchvision, name):
            schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
            torch.library.define(f"torchvision::{name}", schema)


def teach_bfloat16(interpreter):
    """Triton's interpreter keeps bf16 as raw bits, and would do arithmetic on those bits."""
    np, tl, handle = interpreter.np, interpreter.tl, interpreter.TensorHandle
    builder = interpreter.InterpreterBuilder
    dot, cast, binary = builder.create_dot, builder.cast_impl, builder.binary_op

    def widen(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrow(values):
        # To the nearest even, as a GPU does; the interpreter's own cast truncates.
        bits = values.astype(np.float32).view(np.uint32)
        rounded = np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        return handle(rounded.astype(np.uint16), tl.bfloat16)

    def create_dot(self, a, b, *rest):
        return dot(self, widen(a), widen(b), *rest)

    def cast_impl(self, source, to):
        source = widen(source)
        return narrow(source.data) if to.scalar == tl.bfloat16 else cast(self, source, to)

    def binary_op(self, left, right, op):
        if left.dtype.scalar != tl.bfloat16:
            return binary(self, left, right, op)
        result = binary(self, widen(left), widen(right), op)
        return result if result.data.dtype == bool else narrow(result.data)

    builder.create_dot, builder.cast_impl, builder.binary_op = create_dot, cast_impl, binary_op


def prepare_interpreter(interpreter):
    teach_bfloat16(interpreter)
    rig_interpreter_speed.speed_up(interpreter)


ALWAYS = {
    "torchvision.extension": declare_torchvision_ops,
    "triton.runtime.interpreter": prepare_interpreter,
}
WITH_A_CARD = {
    "vllm.platforms.rocm": show_card_to_vllm,
    "vllm.model_executor.kernels.linear.mixed_precision.rdna_hybrid_w4a16": rig_int4_ops.run_on_cpu,
    "sglang.kernels.ops.attention.prefill_attention": show_card_to_sglang,
    "sglang.srt.layers.attention.triton_ops.prefill_attention": show_card_to_sglang,
}


def adjustments():
    return ALWAYS | WITH_A_CARD if os.environ.get("RIG_CARD") else ALWAYS


class Loader(SourceFileLoader):
    def exec_module(self, module):
        if self.name == "vllm.platforms.rocm":
            from unittest import mock

            # vLLM 0.14 asks while this module is still loading.
            with mock.patch("torch.cuda.get_device_properties", card_properties):
                super().exec_module(module)
        else:
            super().exec_module(module)
        adjustments()[self.name](module)


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path, target) if name in adjustments() else None
        if spec is not None:
            spec.loader = Loader(name, spec.origin)
        return spec


def install():
    if Finder in sys.meta_path:
        return
    # Behind every other hook, where it cannot hide a module from the one under test.
    sys.meta_path.insert(sys.meta_path.index(PathFinder), Finder)
    for name, adjust in adjustments().items():
        if name in sys.modules:
            adjust(sys.modules[name])
