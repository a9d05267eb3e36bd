"""Which rotation a host's function makes, found out by calling it on a few numbers."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Form(NamedTuple):
    function: Callable[[Tensor, Any], Tensor]
    """The host's, with its options. It takes a complex table, or a pair of real ones."""
    token_dim: int
    halves: bool
    """A pair is one value from each half of a head, and not two neighbours."""


def form_of(
    function: Callable[[Tensor, Any], Tensor], dtype: torch.dtype, table_ndim: int, is_complex: bool
) -> Form | None:
    """None if it makes none that we know, with such a table."""
    generator = torch.Generator().manual_seed(0)

    def integers(*shape: int) -> Tensor:
        """Small enough that every dtype gives the exact answer."""
        return torch.randint(-7, 8, shape, generator=generator, device="cpu", dtype=torch.float32)

    x = integers(2, 3, 3, 8)
    cos, sin = (integers(*(2, 3)[3 - table_ndim :], 4 if is_complex else 8) for _ in range(2))
    try:
        found = function(x.to(dtype), torch.complex(cos, sin) if is_complex else (cos, sin))
    except Exception:  # The program's own call will raise it too.
        return None
    if not isinstance(found, Tensor) or found.dtype != dtype:
        return None
    if is_complex:
        cos, sin = cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1)
    for token_dim, halves in itertools.product((1, 2), (False,) if is_complex else (False, True)):
        column = torch.arange(8, device="cpu")
        partner = column ^ (4 if halves else 1)
        turned = x[..., partner] * torch.sign(column - partner)
        heads_dim = -1 - token_dim
        expected = x * cos.unsqueeze(heads_dim) + turned * sin.unsqueeze(heads_dim)
        if torch.equal(found.float(), expected):
            return Form(function, token_dim, halves)
    return None
