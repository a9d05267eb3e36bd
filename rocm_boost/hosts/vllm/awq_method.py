"""The method that a converted AWQ layer gets. It is imported only once vLLM is building a model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.quantization import auto_awq

from rocm_boost import log
from rocm_boost.hardware import devices

_BYTES_TO_CONVERT = 12
"""For each weight. vLLM unpacks a whole layer to int32, and holds almost three such copies."""


class AutoAWQMarlinLinearMethod(auto_awq.AutoAWQMarlinLinearMethod):  # type: ignore[misc]
    """vLLM's own, made to accept whatever the stock method does.

    It keeps its parent's name, by which vLLM picks a layer's weight loader.
    """

    def __init__(self, config: Any, go_back: Callable[[Any], None] | None = None) -> None:
        """`go_back` gives a layer the stock method. Both load the same tensors."""
        super().__init__(config)
        self._go_back = go_back

    def process_weights_after_loading(self, layer: Any) -> None:
        go_back, self._go_back = self._go_back, None  # A reload must give the same layout again.
        index, needed = layer.qweight.get_device(), 8 * layer.qweight.numel() * _BYTES_TO_CONVERT
        if go_back and index != devices.CPU and needed > devices.free_memory(index):
            go_back(layer)
            layer.quant_method.process_weights_after_loading(layer)
            return
        super().process_weights_after_loading(layer)
        if go_back:
            layer.register_state_dict_pre_hook(_warn_of_layout)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
        return super().apply(layer, x.contiguous(), bias)  # The kernel refuses a slice of columns.


def _warn_of_layout(*_: object) -> None:
    """vLLM saves sharded state as it lies in memory, and loads it into the stock method."""
    advice = "To save them, start with ROCM_BOOST_DISABLE=awq"
    log.warn_once("awq-saved", "awq has converted weights that vLLM cannot load back. %s", advice)
