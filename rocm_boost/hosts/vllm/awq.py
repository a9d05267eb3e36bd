"""Where vLLM chooses the method of an AWQ layer. On ROCm it never picks its own RDNA kernel."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rocm_boost import installed, log
from rocm_boost.calls.awq import AwqCall, AwqSpec
from rocm_boost.calls.reasons import BATCH_INVARIANT, first_of
from rocm_boost.calls.words import dtype_name
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.dispatch.site import Site
from rocm_boost.hardware import devices
from rocm_boost.hosts.vllm import awq_limits
from rocm_boost.hosts.vllm.awq_cache_key import CacheKey
from rocm_boost.patching.swaps import Moved, Swaps, expect_function, find
from rocm_boost.tuning import conditions

if TYPE_CHECKING:
    from torch import Tensor

_CHOICE = "AutoAWQConfig.get_quant_method"
_DEQUANTISES_FROM_ROWS = 256


@dataclass
class _MethodChoice(AwqCall):
    host: ModuleType
    dispatcher: Dispatcher
    cache_key: CacheKey
    layer: Any
    name: str
    stock_method: Any

    def describe(self) -> AwqSpec:
        engine, config = _engine(), self.stock_method.quant_config
        unsupported = first_of(
            self.dispatcher.is_batch_invariant() and BATCH_INVARIANT,
            awq_limits.of_variables(),
            awq_limits.of_engine(engine),
        ) or awq_limits.of_layer(self.host, config, self.layer)
        like = self._like_input()
        return AwqSpec(
            devices.get(like.get_device()),
            dtype_name(like.dtype),
            config.group_size,
            always_dequantises=not unsupported and _always_dequantises(self.host, engine),
            unsupported=unsupported,
        )

    def stock(self) -> Any:
        return self.stock_method

    def converted(self) -> Any:
        from rocm_boost.hosts.vllm.awq_method import AutoAWQMarlinLinearMethod

        method = AutoAWQMarlinLinearMethod(self.stock_method.quant_config, self._go_back)
        self.cache_key.note_converted(self.name)
        return method

    def seeded(self, sizes: Mapping[str, int]) -> AwqCall:
        from rocm_boost.hosts.vllm.awq_seeded import SeededLayer

        config = self.stock_method.quant_config
        return SeededLayer(self.host, config, self.describe(), self._like_input())

    def _like_input(self) -> Tensor:
        """Not on torch's default device, since parts of a model may be built on `meta`."""
        engine, dtype = _engine(), getattr(self.layer, "params_dtype", None)
        device = engine.device_config.device if engine else "cpu"
        like: Tensor = self.host.torch.empty(0, dtype=dtype, device=device)
        return like

    def _go_back(self, layer: Any) -> None:
        log.warn_once("awq-memory", "awq lacks the memory to convert some layers; they stay stock")
        layer.quant_method = self.stock_method
        self.cache_key.note_stock(self.name)


def _engine() -> Any:
    return sys.modules["vllm.config"].get_current_vllm_config_or_none()


def _always_dequantises(host: ModuleType, engine: Any) -> bool:
    """vLLM traces a model once, at its largest batch, so a branch on the rows is frozen."""
    return (
        engine.compilation_config.mode == sys.modules["vllm.config"].CompilationMode.VLLM_COMPILE
        and engine.scheduler_config.max_num_batched_tokens >= _DEQUANTISES_FROM_ROWS
        and "FP16_MATMUL_HEURISTIC_CONDITION" in host.AutoAWQLinearMethod.apply.__code__.co_varnames
    )


def _install(module: ModuleType, swaps: Swaps, dispatcher: Dispatcher) -> None:
    expect_function(module, find(module, _CHOICE), ["self", "layer", "prefix"])
    stock_class = find(module, "AutoAWQLinearMethod")
    find(module, "AutoAWQMarlinLinearMethod")
    if not installed.module_file(awq_limits.KERNEL_MODULE):
        raise Moved(awq_limits.NO_KERNEL)
    cache_key = CacheKey(find(module, "envs"))

    def wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def get_quant_method(self: Any, layer: Any, prefix: str) -> Any:
            method = stock(self, layer, prefix)
            if type(method) is not stock_class:
                return method
            choice = _MethodChoice(module, dispatcher, cache_key, layer, prefix, method)
            # Decode runs in graphs, so the trial times replays. In a warm-up a rank also waits for
            # another rank's trial, and so they all choose alike.
            with conditions.warm_up_for_graph():
                chosen = dispatcher.run(choice)
            if chosen is method:
                cache_key.note_stock(prefix)
            return chosen

        return get_quant_method

    swaps.attribute(module, _CHOICE, wrap)
    swaps.add(cache_key)


AWQ = Site(
    "vllm.awq",
    AwqSpec,
    ("vllm.model_executor.layers.quantization.auto_awq",),
    r"class AutoAWQMarlinLinearMethod\(",
    _install,
    bypassed=awq_limits.of_card,
    users_choice=awq_limits.of_variables,
)
SITES = (AWQ,)
