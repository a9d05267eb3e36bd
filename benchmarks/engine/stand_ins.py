"""Lets vLLM's real engine run its ROCm code on an NVIDIA GPU. Import it before vLLM.

RIG_CARD names the card that vLLM sees. Without it, or on a ROCm build of torch, nothing is
replaced. vLLM's HIP kernels have no stand-in, so its Triton kernels run where they would have.
"""

import contextlib
import importlib
import inspect
import operator
import os
import re
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

CARD_LIBRARY = Path(__file__).resolve().parents[2] / "tests" / "rig" / "card"
COMPILED_OPS = "_C_stable_libtorch"
AMD_LAUNCH_OPTIONS = {"waves_per_eu", "matrix_instr_nonkdim", "kpack"}


def choose_rocm_platform() -> None:
    """vLLM takes ROCm once amdsmi reports a card and nothing else claims the GPU."""
    sys.path.insert(0, str(CARD_LIBRARY))
    from vllm import platforms

    platforms.builtin_platform_plugins["cuda"] = lambda: None


def with_tuple_return(split_module: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the option of later torch releases that makes every piece of a graph return a tuple."""

    def split(*args: Any, tuple_return: bool = False, **kwargs: Any) -> Any:
        whole = split_module(*args, **kwargs)
        for call in whole.graph.find_nodes(op="call_module") if tuple_return else ():
            piece = whole.get_submodule(call.target)
            (output,) = piece.graph.find_nodes(op="output")
            if isinstance(output.args[0], torch.fx.Node):
                output.args = (output.args,)
                piece.recompile()
                with whole.graph.inserting_after(call):
                    first = whole.graph.call_function(operator.getitem, (call, 0))
                for user in [user for user in call.users if user is not first]:
                    user.replace_input_with(call, first)
        whole.recompile()
        return whole

    return split


def fill_in_older_torch() -> None:
    """vLLM 0.35 expects torch 2.14."""
    splitter = importlib.import_module("torch.fx.passes.split_module")
    if "tuple_return" not in inspect.signature(splitter.split_module).parameters:
        splitter.split_module = with_tuple_return(splitter.split_module)
    if not hasattr(torch.accelerator, "empty_host_cache"):
        torch.accelerator.empty_host_cache = lambda: None


def op_schemas() -> list[str]:
    """The schemas in vLLM's compiled library, which can be read where it cannot be loaded.

    A copy of vLLM without that library needs them as `vllm_schemas.txt` beside its folder.
    """
    package = Path(find_spec("vllm").origin).parent
    for library in package.glob(f"{COMPILED_OPS}*.so"):
        strings = re.findall(rb"\0(\w+\([ -~]*\) *->[ -~]*)", library.read_bytes())
        return sorted({string.decode() for string in strings})
    return package.with_name("vllm_schemas.txt").read_text(encoding="utf-8").splitlines()


def on_gpu(tensor: torch.Tensor, owner: object) -> torch.Tensor:
    """The same memory as a GPU tensor, which keeps `owner` alive."""
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    interface = {
        "shape": ((last + 1) * tensor.itemsize,),
        "typestr": "|u1",
        "version": 2,
        "data": (tensor.data_ptr(), False),
    }
    memory = SimpleNamespace(owner=owner, __cuda_array_interface__=interface)
    flat = torch.as_tensor(memory, device="cuda").view(tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride())


def view_of_pinned(tensor: torch.Tensor) -> torch.Tensor:
    pinned = tensor if tensor.is_pinned() else tensor.pin_memory()
    return on_gpu(pinned, pinned)


def declare_compiled_ops() -> torch.library.Library | None:
    """vLLM's compile passes name these ops, though a dense model calls only two of them."""
    with contextlib.suppress(ImportError):
        importlib.import_module(f"vllm.{COMPILED_OPS}")
        return None
    library = torch.library.Library("_C", "FRAGMENT")
    for schema in op_schemas():
        with contextlib.suppress(RuntimeError, AssertionError):  # Not every match is a schema.
            library.define(schema)
    library.impl("get_cuda_view_from_cpu_tensor", view_of_pinned, "CPU")
    library.impl("weak_ref_tensor", lambda tensor: on_gpu(tensor, None), "CUDA")
    return library


def drop_amd_launch_options() -> None:
    from triton.runtime.jit import JITFunction

    stock = JITFunction.run

    def run(kernel: JITFunction, *args: Any, **options: Any) -> Any:
        for name in AMD_LAUNCH_OPTIONS.difference(kernel.arg_names):
            options.pop(name, None)
        return stock(kernel, *args, **options)

    JITFunction.run = run


def avoid_hip_kernels() -> None:
    from vllm.platforms import rocm

    rocm._rocm_device_count_stateless = lambda *_: 1
    # Before the attention modules load, since they import it by name.
    rocm.use_rocm_custom_paged_attention = lambda *_, **__: False

    from vllm.v1.attention.ops.paged_attn import PagedAttention
    from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash

    def write_to_paged_cache(*args: Any) -> None:
        triton_reshape_and_cache_flash(*args[:8])

    PagedAttention.write_to_paged_cache = staticmethod(write_to_paged_cache)


def stay_in_this_process() -> None:
    """A child process would lack these stand-ins."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect_model: inspect_model()


IN_USE = bool(os.environ.get("RIG_CARD")) and torch.version.hip is None

os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("HF_HUB_OFFLINE", "1")

if IN_USE:
    os.environ.setdefault("VLLM_ROCM_USE_SKINNY_GEMM", "0")
    fill_in_older_torch()
    drop_amd_launch_options()
    choose_rocm_platform()
    library = declare_compiled_ops()  # Its ops last only as long as it does.
    avoid_hip_kernels()
    stay_in_this_process()
