"""One intercepted launch of a Triton kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rocm_boost.dispatch.call import Call, Spec

if TYPE_CHECKING:
    from torch import Tensor

    from rocm_boost.calls.seeds import Seeds


@dataclass(frozen=True)
class KernelArguments:
    """What must be known of one host kernel, by the names of its arguments."""

    inputs: tuple[str, ...]
    """Tensors with the launch's data, which a trial looks at."""
    output: str
    shaped: tuple[str, str, str]
    """Tensors whose shapes and dtypes go into the signature, as do `constants`, `outline`, the grid
    and `num_warps`. Launches of one signature share a plan, so `describe` may read nothing else."""
    constants: tuple[str, ...]
    describe: Callable[[Launch], Spec]
    seeded: Callable[[Launch, Mapping[str, int], Seeds], Launch]
    """Given its spec's `sizes`, the same launch on tensors of its own."""
    strides: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The tensors that `seeded` replaces, each with the arguments that hold its strides."""
    optional: tuple[str, ...] = ()
    """More constants, which some releases lack."""
    needs: tuple[str, ...] = ()
    """Further arguments that patches read or change."""
    outline: Callable[[], Hashable] | None = None
    """Gives the outline that the kernel's launcher has noted, or None to leave the launch alone.
    It must cover the device, and the shapes of the first and last of `shaped`."""


class Launch(Call):
    __slots__ = ("args", "arguments", "grid", "kernel", "kwargs", "positions")

    def __init__(
        self,
        arguments: KernelArguments,
        kernel: Any,
        positions: Mapping[str, int],
        grid: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> None:
        self.arguments, self.kernel, self.positions = arguments, kernel, positions
        self.grid, self.args, self.kwargs = grid, args, kwargs

    def __getitem__(self, name: str) -> Any:
        return self.kwargs[name] if name in self.kwargs else self.args[self.positions[name]]

    def pick(self, names: Sequence[str]) -> list[Any]:
        args, kwargs, positions = self.args, self.kwargs, self.positions
        return [kwargs[name] if name in kwargs else args[positions[name]] for name in names]

    def get(self, name: str, default: Any = None) -> Any:
        passed = name in self.kwargs or self.positions.get(name, len(self.args)) < len(self.args)
        return self[name] if passed else default

    def describe(self) -> Spec:
        return self.arguments.describe(self)

    def stock(self) -> Any:
        return start(self.kernel, self.grid, self.args, self.kwargs)

    def changed(self, changes: Mapping[str, Any], grid: Any = None) -> Any:
        """Launch with other values for some `constants` or options, and perhaps another grid."""
        return start(self.kernel, grid or self.grid, self.args, {**self.kwargs, **changes})

    def inputs(self) -> list[Tensor]:
        return self.pick(self.arguments.inputs)

    def seeded(self, sizes: Mapping[str, int]) -> Launch:
        from rocm_boost.calls.seeds import Seeds

        return self.arguments.seeded(self, sizes, Seeds(self[self.arguments.output].device))

    def on_scratch_output(self) -> Launch:
        from rocm_boost.ops.layout import zeros_with_strides_of

        name = self.arguments.output
        return self.replacing({name: zeros_with_strides_of(self[name])}, self.grid)

    def replacing(self, values: Mapping[str, Any], grid: Any) -> Launch:
        """With other arguments. Those that hold a new tensor's strides follow it."""
        args, kwargs, changes = list(self.args), dict(self.kwargs), dict(values)
        for name in values.keys() & self.arguments.strides.keys():
            changes.update(zip(self.arguments.strides[name], values[name].stride(), strict=False))
        for name in changes.keys() & self.positions.keys():  # Older releases lack some strides.
            if self.positions[name] < len(args):
                args[self.positions[name]] = changes[name]
            else:
                kwargs[name] = changes[name]
        return Launch(self.arguments, self.kernel, self.positions, grid, args, kwargs)

    def output(self, returned: Any) -> Any:
        return self[self.arguments.output]


def tritons_getitem(kernel: Any) -> object:
    """Triton's own `[grid]`, if the kernel has it. It only calls `run`, so we may skip it."""
    method = getattr(type(kernel), "__getitem__", None)
    return method if getattr(method, "__module__", None) == "triton.runtime.jit" else None


def start(kernel: Any, grid: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if tritons_getitem(kernel):
        # `kwargs` first: Python then copies the dict whole, and not its 70 keys one by one.
        return kernel.run(*args, **kwargs, grid=grid, warmup=False)
    return kernel[grid](*args, **kwargs)


def options(warps: object, stages: object, waves_per_eu: object = 0) -> dict[str, Any]:
    """Triton's launch options. Its CUDA backend refuses AMD's occupancy hint."""
    import torch

    chosen = {"num_warps": warps, "num_stages": stages}
    if waves_per_eu and torch.version.cuda is None:
        chosen["waves_per_eu"] = waves_per_eu
    return chosen
