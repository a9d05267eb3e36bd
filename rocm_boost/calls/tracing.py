"""What a call looks like while `torch.compile` traces it, read without tying the graph to that.

`note` runs inside the trace. A function that is `traced_as_constant` then gets its answer from
`noted`, and may run a trial on it.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocm_boost.tuning import conditions


class Layout(NamedTuple):
    shape: tuple[int, ...]
    """As it is in the call that is being traced."""
    strides: tuple[int, ...]
    is_fixed: tuple[bool, ...]
    """For each dimension, whether the graph will meet no other size."""
    dtype: torch.dtype
    device: torch.device

    def blank(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


class Traced(NamedTuple):
    layouts: tuple[Layout, ...] = ()
    """Of the tensors that were given. Empty if a size depends on the data."""
    is_replayed: bool = False
    """The compiler will capture the graph, as under `mode="reduce-overhead"`."""

    @property
    def is_fixed(self) -> bool:
        return all(all(layout.is_fixed) for layout in self.layouts)


class _Noted(threading.local):
    traced = Traced()


_noted = _Noted()


def note(a: Tensor, b: Tensor, c: Tensor | None, d: Tensor | None = None) -> None:
    from torch._dynamo.comptime import comptime

    comptime(_read)


def _read(frame: Any) -> None:
    _noted.traced = Traced()
    # These are Dynamo's internals. Without them, a graph goes by rules and stored results alone.
    with contextlib.suppress(Exception):
        given = (
            each for each in map(frame.get_local, "abcd") if issubclass(each.python_type(), Tensor)
        )
        _noted.traced = Traced(tuple(_layout(each.as_fake()) for each in given))
        tracer = frame._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        options = tracer.output.compiler_fn.get_compiler_config()
        _noted.traced = _noted.traced._replace(is_replayed=bool(options["triton.cudagraphs"]))


def _layout(fake: Tensor) -> Layout:
    def now(size: Any) -> int:
        return size if isinstance(size, int) else int(size.node.hint)

    is_fixed = tuple(isinstance(size, int) or size.node.expr.is_number for size in fake.shape)
    shape, strides = (tuple(map(now, sizes)) for sizes in (fake.shape, fake.stride()))
    return Layout(shape, strides, is_fixed, fake.dtype, fake.device)


@contextlib.contextmanager
def noted() -> Iterator[Traced]:
    """Meanwhile, calls run as they will in the graph, and not as they do while it is traced."""
    traced, _noted.traced = _noted.traced, Traced()
    was_compiling, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, False
    try:
        with conditions.warm_up_for_graph() if traced.is_replayed else contextlib.nullcontext():
            yield traced
    finally:
        torch.compiler._is_compiling_flag = was_compiling
