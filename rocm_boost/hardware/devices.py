"""The devices that torch sees. Nothing here starts the GPU before the program has."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rocm_boost import installed, log
from rocm_boost.hardware import architectures
from rocm_boost.state import process

CPU = -1
"""What `Tensor.get_device()` returns for a tensor that is on no GPU."""


@dataclass(frozen=True)
class Device:
    index: int
    name: str
    real_arch: str | None = None
    compute_units: int = 0
    simulated_arch: str | None = None
    error: str | None = None
    """Why torch could not describe the device."""

    @property
    def arch(self) -> str | None:
        """The architecture that gates go by."""
        return self.simulated_arch or self.real_arch

    @property
    def is_gpu(self) -> bool:
        return self.index != CPU


def _torch() -> Any:
    return sys.modules["torch"]


def is_rocm() -> bool:
    return bool(getattr(installed.imported("torch", "version"), "hip", None))


def is_started() -> bool:
    try:
        return bool(installed.imported("torch", "cuda").is_initialized())
    except AttributeError:  # torch is not imported, or only half.
        return False


def get(index: int) -> Device:
    """Describe a device that holds a tensor already, or any device once the GPU is started."""
    known = process.devices.get(index)
    return known or process.devices.setdefault(index, _query(index, process.settings.arch))


def _query(index: int, simulated: str | None) -> Device:
    if index == CPU:
        return Device(CPU, "CPU", simulated_arch=simulated)
    try:
        properties = _torch().cuda.get_device_properties(index)
        return Device(
            index,
            str(getattr(properties, "name", f"GPU {index}")),
            # CUDA builds have `gcnArchName` too, and put the card's name in it.
            architectures.parse(getattr(properties, "gcnArchName", None)) if is_rocm() else None,
            int(getattr(properties, "multi_processor_count", 0)),
            simulated,
        )
    except Exception as error:
        log.debug("torch cannot describe GPU %d: %r", index, error)
        cause = log.summary(error)
        return Device(index, f"GPU {index}", simulated_arch=simulated, error=cause)


def visible() -> list[Device]:
    """Every GPU that torch counts. This starts the GPU, so ask `is_started` or `when_started`."""
    return [get(index) for index in range(_torch().cuda.device_count())]


def when_started(callback: Callable[[list[Device]], None]) -> None:
    """Call back with the visible GPUs just after torch itself starts them, or now if it has."""

    def guarded() -> None:
        # An error here would make torch's own start-up fail.
        try:
            callback(visible())
        except Exception as error:
            log.warn_once("start", "could not look at the GPUs: %r", error)

    cuda = _torch().cuda
    # While torch runs its queue it holds the lock that `_lazy_call` would wait for.
    if is_started() or hasattr(getattr(cuda, "_tls", None), "is_initializing"):
        guarded()
    else:
        cuda._lazy_call(guarded)


def is_capturing() -> bool:
    """Whether this thread is recording a GPU graph."""
    cuda = sys.modules["torch"].cuda
    try:
        return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())
    except RuntimeError:  # A build without GPU support.
        return False


def side_stream(index: int) -> Any:
    """Always the same one, since libraries keep a workspace for each stream that they meet."""
    known = process.side_streams.get(index)
    return known or process.side_streams.setdefault(index, _torch().cuda.Stream(index))


def synchronize(index: int) -> None:
    # One stream only: waiting for the whole device could wait for another rank's collective.
    _torch().cuda.current_stream(index).synchronize()


def free_memory(index: int) -> int:
    """Bytes that a new tensor could take, counting what torch's allocator holds unused."""
    cuda = _torch().cuda
    free, total = cuda.mem_get_info(index)
    allocated = cuda.memory_allocated(index)
    fraction = getattr(cuda, "get_per_process_memory_fraction", lambda _: 1.0)(index)
    return int(min(free + cuda.memory_reserved(index), total * fraction) - allocated)


def kernel_target(index: int) -> str:
    """The row of tiles for our own kernels. It goes by the real card, which has to run them."""
    device = get(index)
    if device.is_gpu and not is_rocm():
        return "NVIDIA"
    return architectures.family(device.arch) or ""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | _torch().cuda.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(
        sign in str(error).lower() for sign in ("out of memory", "alloc_failed")
    )
