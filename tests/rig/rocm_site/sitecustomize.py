"""Makes the CPU torch of a fresh process, and of its children, pass for a ROCm build.

torch's own start-up and its queue of deferred calls stay real. STAND_IN_GPUS lists the cards, each
as `gfx1200` or `gfx1200/fault`. STAND_IN_LOG names a file that records what was done to them.
As on ROCm, attention is fused or not by the current device, wherever its tensors are.
"""

import os
import signal
import time
import warnings
from types import SimpleNamespace

import rig_stand_ins

CARDS = [card.partition("/")[::2] for card in os.environ["STAND_IN_GPUS"].split()]
EXPERIMENTAL = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"


def note(event):
    with open(os.environ["STAND_IN_LOG"], "a", encoding="utf-8") as file:
        file.write(f"{event}\n")


def properties(index):
    arch, fault = CARDS[index]
    if fault == "crash-when-asked":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "raise-when-asked":
        raise RuntimeError("HIP error: invalid device ordinal")
    return SimpleNamespace(name=f"Stand-in {arch}", gcnArchName=arch, multi_processor_count=20)


def move(tensor, index):
    """The tensor as it arrives on that card."""
    note(f"work on {index}, experimental={os.environ.get(EXPERIMENTAL)}")
    fault = CARDS[index][1]
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "hang":
        time.sleep(600)
    if fault == "raise":
        raise RuntimeError("HIP error: invalid device function")
    if fault == "full":
        raise RuntimeError("HIP out of memory")
    return tensor * 0 if fault == "zeros" else tensor


def override_fused_kernel(torch, current):
    name = "_scaled_dot_product_flash_attention_for_cpu"
    real = torch.library.get_kernel(f"aten::{name}", "CPU")

    def kernel(keys, query, *args, **kwargs):
        arch, fault = CARDS[current.index]
        if arch.startswith("gfx103") and not torch.backends.cuda.math_sdp_enabled():
            raise RuntimeError("No available kernel. Aborting execution.")
        if fault == "no-launch":
            raise RuntimeError("HIP error: invalid argument")
        output, statistics = real.call_boxed(keys, query, *args, **kwargs)
        if fault == "wide-garbage" and query.size(-1) > 256 and os.environ.get(EXPERIMENTAL):
            output.fill_(query.size(-1))
        return output, statistics

    current.library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a kernel is being overridden.
        current.library.impl(name, kernel, "CPU", with_keyset=True)


def disguise(torch):
    current = SimpleNamespace(index=0)
    override_fused_kernel(torch, current)
    torch._C._cuda_setDevice = lambda index: setattr(current, "index", index)
    real_to = torch.Tensor.to

    def to(tensor, *arguments, **options):
        if arguments and isinstance(arguments[0], str) and arguments[0].startswith("cuda:"):
            torch.cuda.init()
            return move(tensor, int(arguments[0].partition(":")[2]))
        return real_to(tensor, *arguments, **options)

    torch.Tensor.to = to
    key_for = torch._C._dispatch_key_for_device
    torch._C._dispatch_key_for_device = lambda kind: key_for("cpu" if kind == "cuda" else kind)
    torch.version.hip = "7.1.0"
    torch._C._cuda_init = lambda: note("start")
    torch._C._cuda_getDeviceCount = torch.cuda.device_count = lambda: len(CARDS)
    torch.cuda._cudart = object()
    torch.cuda._is_compiled = lambda: False  # Or Dynamo would import bindings that are not there.
    torch.cuda._get_device_properties = properties
    torch.cuda._queued_calls.clear()  # torch's own checks of the cards.
    if os.environ.get("STAND_IN_NO_DISTRIBUTED"):
        # Such a build keeps only a stub of ProcessGroup.
        for name in set(vars(torch.distributed)) - {"ProcessGroup"}:
            if not name.startswith("__"):
                delattr(torch.distributed, name)
        torch.distributed.is_available = lambda: False


rig_stand_ins.ALWAYS["torch"] = disguise
rig_stand_ins.install()
