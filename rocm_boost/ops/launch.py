"""What the launchers of our Triton kernels share: input checks, and the launch itself."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocm_boost.ops import portable

DTYPES = (torch.float16, torch.bfloat16)
_INTERPRETED = bool(portable.INTERPRETED)
_C: Any = torch._C
_MAX_KNOWN = 1024  # A server sees endless lengths.
_IS_ROCM = torch.version.hip is not None
_BUFFER_LIMIT = 2**31
"""On AMD, Triton compiles another variant for a tensor whose storage has so many bytes."""


class Launch(NamedTuple):
    """A kernel call as data, so that it can also be compiled for a GPU that is not here."""

    kernel: Any
    programs: int
    args: tuple[Any, ...]
    options: dict[str, int]

    def run(self, device_index: int) -> Any:
        """Returns the compiled kernel, or None in Triton's interpreter."""
        # Triton launches on the current device, wherever the tensors are.
        if device_index < 0 or device_index == torch.cuda.current_device():
            return self.kernel[(self.programs,)](*self.args, **self.options)
        with torch.cuda.device(device_index):
            return self.kernel[(self.programs,)](*self.args, **self.options)


class _Known(NamedTuple):
    steps: list[tuple[Any, int, bool, tuple[Any, ...]]]
    """Each launch's compiled kernel, its count of the call's tensors, whether scratch comes next,
    and its other arguments."""
    device_index: int
    scratch_size: int


class LaunchCache:
    """Repeats one function's launches on new tensors of the same layouts.

    Checking the arguments, planning, and Triton's search for the compiled variant take most of a
    launch's time, and every layer of a model would repeat them. A kernel's first arguments are the
    first of `tensors`, and `settings` is all else that the launch was planned from.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, _Known] = {}

    def repeat(self, settings: Hashable, tensors: Sequence[Tensor | None]) -> bool:
        """Launch as before, if there has been such a call."""
        if not self._known:
            return False
        key, addresses = _read(settings, tensors)
        try:
            steps, device_index, scratch_size = self._known[key]
        except (KeyError, TypeError):
            return False
        if device_index != _C._cuda_getDevice():
            return False
        stream = _C._cuda_getCurrentRawStream(device_index)
        scratch = new_scratch(scratch_size, device_index) if scratch_size else None
        for start, count, takes_scratch, rest in steps:
            if takes_scratch and scratch is not None:
                start(*addresses[:count], scratch.data_ptr(), *rest, stream=stream)
            else:
                start(*addresses[:count], *rest, stream=stream)
        return True

    def run(
        self,
        launches: Sequence[Launch],
        settings: Hashable,
        tensors: Sequence[Tensor | None],
        scratch: Tensor | None = None,
    ) -> None:
        """Make new launches, and keep them unless they were planned on copies of these tensors.

        `scratch`, from `new_scratch`, is an argument that may follow a kernel's tensors.
        """
        device_index = launches[0].args[0].get_device()
        compiled = [launch.run(device_index) for launch in launches]
        if compiled[0] is None or _INTERPRETED:
            return
        steps = []
        for kernel, launch in zip(compiled, launches, strict=True):
            count = sum(itertools.takewhile(bool, map(operator.is_, launch.args, tensors)))
            takes_scratch = scratch is not None and launch.args[count] is scratch
            rest = launch.args[count + takes_scratch :]
            if any(isinstance(argument, Tensor) for argument in rest):
                return
            steps.append((kernel[launch.programs, 1, 1], count, takes_scratch, rest))
        if len(self._known) >= _MAX_KNOWN:
            self._known.clear()
        key, _ = _read(settings, tensors)
        with contextlib.suppress(TypeError):  # A setting may be a list.
            self._known[key] = _Known(steps, device_index, 0 if scratch is None else len(scratch))


def new_scratch(size: int, device: int | torch.device) -> Tensor:
    """A new one for each call: torch's allocator keeps streams and graphs from sharing it."""
    return torch.empty(size, dtype=torch.float32, device=device)


def _read(settings: Hashable, tensors: Sequence[Tensor | None]) -> tuple[Hashable, list[Any]]:
    """All that the checks, the plan and Triton's choice of variant go by; and the addresses."""
    key: list[Any] = [settings, torch.is_grad_enabled()]
    addresses: list[Any] = []
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            key.append(type(tensor))
            addresses.append(None)
            continue
        address = tensor.data_ptr()
        addresses.append(address)
        key += (
            tensor.shape,
            tensor.stride(),
            tensor.dtype,
            tensor.get_device(),
            tensor.requires_grad,
            address % 16,
            _IS_ROCM and tensor.untyped_storage().nbytes() >= _BUFFER_LIMIT,
        )
    return tuple(key), addresses


def check_operands(dtypes: Sequence[torch.dtype] = DTYPES, /, **operands: Tensor | None) -> None:
    """Require one of these dtypes, one device that can run Triton, and no need for gradients."""
    lead_name, lead = next(iter(operands.items()))
    assert lead is not None
    dtype, device = lead.dtype, lead.device
    if dtype not in dtypes:
        names = " or ".join(str(each).removeprefix("torch.") for each in dtypes)
        raise ValueError(f"{lead_name} must be {names}, not {dtype}")
    for name, tensor in operands.items():
        if tensor is None:
            continue
        if tensor.dtype != dtype or tensor.device != device:
            raise ValueError(
                f"{name} is {tensor.dtype} on {tensor.device}, "
                f"but {lead_name} is {dtype} on {device}"
            )
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} needs gradients, which this kernel lacks: use torch.no_grad()"
            )
    if not (lead.is_cuda or (_INTERPRETED and lead.is_cpu)):
        raise ValueError(
            f"{lead_name} is on {device}: use a GPU, or set TRITON_INTERPRET=1 to simulate one"
        )


def check_tile(tile: tuple[int, ...], blocks: tuple[int, ...], warps: int, stages: int) -> None:
    if min(blocks) < 16 or min(warps, stages) < 1 or any(n & (n - 1) for n in (*blocks, warps)):
        raise ValueError(
            f"{tile} needs blocks that are powers of two from 16, "
            "warps that are a power of two, and at least one stage"
        )


def tile_options(target: str, warps: int, stages: int, waves_per_eu: int) -> dict[str, int]:
    """Triton's launch options on a GPU of this family."""
    options = {"num_warps": warps, "num_stages": stages}
    if target != "NVIDIA" and waves_per_eu:
        options["waves_per_eu"] = waves_per_eu
    elif waves_per_eu > 2:  # NVIDIA's equivalent: that many warps share a lane's 512 registers.
        options["maxnreg"] = 512 // waves_per_eu // 8 * 8
    return options
