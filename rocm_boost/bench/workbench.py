"""The device and the process that built-in examples run in, for `bench` and `tune`."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import os
import sys
from collections.abc import Iterator
from typing import Any

from rocm_boost import log, runtime
from rocm_boost.bench import workloads
from rocm_boost.bench.workloads import Job
from rocm_boost.dispatch.patch import Example
from rocm_boost.hardware import architectures, devices
from rocm_boost.hardware.devices import Device
from rocm_boost.settings import Settings

# For this process alone, once torch has found no GPU. Triton reads the first as each kernel is
# defined, and vLLM drops Triton where no driver is active, unless the GPUs look hidden on purpose.
_INTERPRETER = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}


@contextlib.contextmanager
def patches_off(user: Settings) -> Iterator[None]:
    """Run stock, with the user's architecture, store and log level."""
    off = runtime.STOPPED.disabled
    with runtime.using(dataclasses.replace(user, disabled=off, enabled=frozenset(), problems=())):
        for problem in user.problems:  # Here, and not again after each switch of settings.
            log.warning("%s", problem)
        yield


def open_device() -> Device:
    """Start torch, and make the first usable GPU current. Raises HostMissing without torch."""
    torch = workloads.require("torch")
    gpus = [gpu for gpu in devices.visible() if not gpu.error] if torch.cuda.is_available() else []
    if not gpus:
        os.environ.update(_INTERPRETER)
        return devices.get(devices.CPU)
    gpu = min(gpus, key=lambda gpu: gpu.real_arch in architectures.DISPLAY_ONLY)
    torch.cuda.set_device(gpu.index)
    return gpu


def sized_for(example: Example, device: Device) -> Example:
    if device.is_gpu:
        return example
    # Triton's interpreter does arithmetic on the raw bits of bfloat16.
    dtype = "float16" if example.dtype == "bfloat16" else example.dtype
    return dataclasses.replace(example, shape={**example.shape, **example.small}, dtype=dtype)


def torch_name(device: Device) -> str:
    return f"cuda:{device.index}" if device.is_gpu else "cpu"


def build(example: Example, device: Device) -> Job:
    return workloads.build(example.workload, torch_name(device), example.dtype, **example.shape)


def release_memory(device: Device) -> None:
    """Leave the next example the whole card."""
    if device.is_gpu:
        torch: Any = sys.modules["torch"]
        gc.collect(1)  # A caught error's frames hold tensors. A full collection is slow.
        with contextlib.suppress(RuntimeError):  # After a GPU fault, every call raises.
            torch.cuda.empty_cache()


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keep stdout for the result: hosts log to it, from Python, from C and from compilers."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()  # What a host wrote through a reference that it took earlier.
        os.dup2(saved, 1)
        os.close(saved)
