"""The one mechanism for changing a host's Triton launches.

`kernel[grid](...)` bypasses function wrappers, and launchers are imported by name. So the
module's kernel global is replaced by a proxy that sees each launch.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch import Tensor

from rocm_boost.patching.records import Facts, Moved
from rocm_boost.patching.router import UNDECIDED, Router
from rocm_boost.patching.swaps import Swaps, find


@dataclass(frozen=True)
class Kernel:
    """What the route must know of one host kernel, by the names of its arguments."""

    inputs: tuple[str, ...]
    """Tensors with the launch's data, which a trial looks at."""
    output: str
    shaped: tuple[str, str, str]
    """Tensors whose shapes and dtypes, with `constants`, `outline`, the grid and `num_warps`, tell
    one launch from another. Launches that they do not tell apart share a plan, so `describe` must
    go by nothing else."""
    constants: tuple[str, ...]
    describe: Callable[[Launch], Facts]
    optional: tuple[str, ...] = ()
    """More constants, which some releases lack."""
    needs: tuple[str, ...] = ()
    """Further arguments that patches read or change."""
    outline: Callable[[], Hashable] | None = None
    """What its launcher told us of the launch to come, or None to leave that alone. It covers the
    device, and the shapes of the first and last of `shaped`."""


class Launch:
    """One intercepted launch."""

    __slots__ = ("args", "grid", "kernel", "kwargs", "positions", "spec")

    def __init__(
        self,
        spec: Kernel,
        kernel: Any,
        positions: Mapping[str, int],
        grid: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> None:
        self.spec, self.kernel, self.positions = spec, kernel, positions
        self.grid, self.args, self.kwargs = grid, args, kwargs

    def __getitem__(self, name: str) -> Any:
        return self.kwargs[name] if name in self.kwargs else self.args[self.positions[name]]

    def pick(self, names: Sequence[str]) -> list[Any]:
        args, kwargs, positions = self.args, self.kwargs, self.positions
        return [kwargs[name] if name in kwargs else args[positions[name]] for name in names]

    def get(self, name: str, default: Any = None) -> Any:
        passed = name in self.kwargs or self.positions.get(name, len(self.args)) < len(self.args)
        return self[name] if passed else default

    def stock(self) -> Any:
        return _start(self.kernel, self.grid, self.args, self.kwargs)

    def changed(self, changes: Mapping[str, Any], grid: Any = None) -> Any:
        """Launch with other values for some `constants` or options, and perhaps another grid."""
        return _start(self.kernel, grid or self.grid, self.args, {**self.kwargs, **changes})

    def inputs(self) -> list[Tensor]:
        return self.pick(self.spec.inputs)

    def rehearsal(self) -> Launch:
        output = self[self.spec.output]
        scratch = output.new_empty_strided(output.shape, output.stride()).zero_()
        args, kwargs = list(self.args), dict(self.kwargs)
        if self.spec.output in kwargs:
            kwargs[self.spec.output] = scratch
        else:
            args[self.positions[self.spec.output]] = scratch
        return Launch(self.spec, self.kernel, self.positions, self.grid, args, kwargs)

    def output(self, returned: Any) -> Any:
        return self[self.spec.output]

    def race_bytes(self) -> int:
        output: Tensor = self[self.spec.output]
        return 2 * output.size(0) * output.stride(0) * output.element_size()

    def slice_if_oversized(self, free_bytes: int) -> None:
        return None

    slice_under_repair = slice_if_oversized


def _forwarding_getitem(kernel: Any) -> object:
    """Triton's own `[grid]`, if the kernel has it. It only calls `run`, so we may skip it."""
    method = getattr(type(kernel), "__getitem__", None)
    return method if getattr(method, "__module__", None) == "triton.runtime.jit" else None


def _start(kernel: Any, grid: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if _forwarding_getitem(kernel):
        # `kwargs` first: Python then copies the dict whole, and not its 70 keys one by one.
        return kernel.run(*args, **kwargs, grid=grid, warmup=False)
    return kernel[grid](*args, **kwargs)


def intercept(module: ModuleType, name: str, spec: Kernel, swaps: Swaps, router: Router) -> None:
    names = argument_names(module, name)
    wanted = {*spec.inputs, spec.output, *spec.shaped, *spec.constants, *spec.needs}
    if missing := sorted(wanted - set(names)):
        raise Moved(f"{name} no longer takes {', '.join(missing)}")
    swaps.attribute(module, name, functools.partial(_proxy, spec, names, router))


def argument_names(module: ModuleType, name: str) -> list[str]:
    kernel = find(module, name)
    # An autotuner picks its own tiles, and without Triton a kernel is a plain function.
    if not hasattr(kernel, "arg_names") or hasattr(kernel, "configs"):
        raise Moved(f"{name} is not a plain Triton kernel")
    return list(kernel.arg_names)


class _Transparent(wrapt.CallableObjectProxy):  # type: ignore[misc,type-arg,unused-ignore]
    """wrapt's proxies refuse to be copied or pickled. Here that gives a stock kernel."""

    def __copy__(self) -> Any:
        return copy.copy(self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__wrapped__.__reduce_ex__(protocol)


def _proxy(spec: Kernel, names: list[str], router: Router, kernel: Any) -> Any:
    positions = {name: index for index, name in enumerate(names)}
    constants = operator.itemgetter(*spec.constants, *(n for n in spec.optional if n in positions))
    shaped_by_position = operator.itemgetter(*(positions[name] for name in spec.shaped))
    shaped_by_keyword = operator.itemgetter(*spec.shaped)
    plans, outline_of, is_compiling = router.plans, spec.outline, torch.compiler.is_compiling
    forwarding = _forwarding_getitem(kernel)

    def launch(grid: Any, outline: Hashable, /, *args: Any, **kwargs: Any) -> Any:
        try:
            try:
                values = constants(kwargs)
                first, second, last = (
                    shaped_by_position(args) if args else shaped_by_keyword(kwargs)
                )
            except LookupError:  # Passed in another way, or left to a default.
                args, kwargs = (), dict(zip(names, args, strict=False)) | kwargs
                values = constants(dict.fromkeys(names) | kwargs)
                first, second, last = shaped_by_keyword(kwargs)
            signature = (
                outline or (first.shape, last.shape, first.get_device()),
                second.shape,
                first.dtype,
                second.dtype,
                last.dtype,
                values,
                kwargs.get("num_warps"),
                None if callable(grid) else grid,
            )
            plan = plans.get(signature, UNDECIDED)
        except (TypeError, AttributeError, KeyError):
            plan = None  # Not arguments that we know. Triton copes, or says why not.
        if plan is not None:
            call = Launch(spec, kernel, positions, grid, args, kwargs)
            if plan is UNDECIDED:
                plan = router.decide(signature, spec.describe, call, outline)
            if plan is not None:
                return plan(call)
        if type(kernel).__getitem__ is forwarding:  # What `_start` would do, less one call.
            return kernel.run(*args, **kwargs, grid=grid, warmup=False)
        return _start(kernel, grid, args, kwargs)

    class RoutedKernel(_Transparent):
        def __getitem__(self, grid: Any) -> Any:
            outline = None
            if is_compiling() or (outline_of and (outline := outline_of()) is None):
                return kernel[grid]
            return functools.partial(launch, grid, outline)

    return RoutedKernel(kernel)


def options(warps: object, stages: object, waves_per_eu: object = 0) -> dict[str, Any]:
    """Triton's launch options. Its CUDA backend refuses AMD's occupancy hint."""
    chosen = {"num_warps": warps, "num_stages": stages}
    if waves_per_eu and torch.version.cuda is None:
        chosen["waves_per_eu"] = waves_per_eu
    return chosen
