"""A seeded AWQ layer, which a trial runs through each of vLLM's two methods."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rocm_boost.calls import awq
from rocm_boost.calls.seeds import Seeds
from rocm_boost.hosts.vllm.awq_method import AutoAWQMarlinLinearMethod
from rocm_boost.tuning import conditions

_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
"""Where in a word of an AWQ checkpoint each of its eight columns lies."""


class SeededLayer(awq.AwqCall):
    def __init__(self, host: ModuleType, config: Any, spec: awq.AwqSpec, like: Tensor) -> None:
        """`like` has the dtype and device of the layer's input."""
        self._host, self._config, self._spec = host, config, spec
        side, groups = awq.SEEDED_SIDE, awq.SEEDED_SIDE // spec.group_size
        seeds, words = Seeds(like.device), like.new_empty(1, 1, dtype=torch.int32)
        like = like.new_empty(1, 1)

        def seeded(template: Tensor, *shape: int, std: float = 1.0) -> Tensor:
            return seeds.like(template, shape, std).contiguous()

        self._weights = {
            "qweight": seeded(words, side, side // 8),
            "qzeros": seeded(words, groups, side // 8),
            "scales": seeded(like, groups, side, std=0.2 * side**-0.5).abs(),
        }
        self._bias = seeded(like, 1, side)[0]
        self._steps = [seeded(like, rows, side) for rows in awq.DECODE_ROWS]

    def stock(self) -> Tensor:
        if self._spec.always_dequantises:
            return self._decode(self._as_compiled)
        return self._decode(self._stock_layer)

    def converted(self) -> Tensor:
        with conditions.paused("another trial is running"):  # Its Triton launch is a site too.
            return self._decode(self._converted_layer)

    def exact(self) -> Tensor:
        qweight, qzeros, scales = self._weights.values()
        groups = _unpacked(qweight).view(len(scales), -1, scales.size(1)).double()
        groups.sub_(_unpacked(qzeros)[:, None]).mul_(scales[:, None])
        return torch.cat(self._steps).double() @ groups.flatten(0, 1) + self._bias

    def _decode(self, layer: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.cat([layer(x) for x in self._steps])

    def _as_compiled(self, x: Tensor) -> Tensor:
        """The stock method's branch for many rows, which is all that a compiled model keeps."""
        qweight, qzeros, scales = self._weights.values()
        dense = self._host.ops.awq_dequantize(qweight, scales, qzeros, 0, 0, 0)
        return torch.matmul(x, dense).add_(self._bias)

    @functools.cached_property
    def _stock_layer(self) -> Callable[[Tensor], Tensor]:
        return self._loaded(self._host.AutoAWQLinearMethod(self._config))

    @functools.cached_property
    def _converted_layer(self) -> Callable[[Tensor], Tensor]:
        """Made in the candidate's first run, so that a failure to convert counts against it."""
        return self._loaded(AutoAWQMarlinLinearMethod(self._config))

    def _loaded(self, method: Any) -> Callable[[Tensor], Tensor]:
        layer, side = torch.nn.Module(), awq.SEEDED_SIDE
        with self._bias.device:
            method.create_weights(layer, side, [side], side, side, self._bias.dtype)
        for name, values in self._weights.items():
            getattr(layer, name).data.copy_(values)
        method.process_weights_after_loading(layer)
        return functools.partial(method.apply, layer, bias=self._bias)


def _unpacked(words: Tensor) -> Tensor:
    columns = [(words >> 4 * place & 15).to(torch.uint8) for place in _PLACES]
    return torch.stack(columns, -1).flatten(1)
