"""Seeded random tensors and weights that leave the program's own random state alone."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor


class Inputs:
    def __init__(self, device: str, dtype: torch.dtype) -> None:
        self.device = torch.device(device)
        self.dtype = dtype
        self._generator = torch.Generator(self.device).manual_seed(0)

    def normal(self, *shape: int, std: float = 1.0) -> Tensor:
        values = torch.empty(shape, device=self.device, dtype=self.dtype)
        return values.normal_(std=std, generator=self._generator)

    def below(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(
            limit, shape, device=self.device, dtype=torch.int32, generator=self._generator
        )

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, device=self.device, generator=self._generator)

    def integers(self, values: Iterable[int]) -> Tensor:
        return torch.tensor(list(values), device=self.device, dtype=torch.int32)

    def offsets(self, lengths: Sequence[int]) -> Tensor:
        """Where each sequence of a packed batch starts, and then where the last one ends."""
        return self.integers(accumulate(lengths, initial=0))

    def output(self, *shape: int) -> Tensor:
        """A buffer in which anything that a kernel fails to write stands out."""
        return torch.full(shape, torch.nan, device=self.device, dtype=self.dtype)

    def with_weights(self, module: Any) -> Any:
        """Give a module that was built on the meta device weights that keep values near 1."""
        module = module.to(self.dtype).to_empty(device=self.device).requires_grad_(False).eval()
        for name, parameter in module.named_parameters():
            if parameter.dim() > 1:
                values = self.normal(*parameter.shape, std=parameter.shape[-1] ** -0.5)
            elif name.endswith("bias"):
                # Small, or it would hide the attention's output, which is an average.
                values = self.normal(*parameter.shape, std=0.01)
            else:
                values = 1 + self.normal(*parameter.shape, std=0.1)
            parameter.copy_(values)
        return module
