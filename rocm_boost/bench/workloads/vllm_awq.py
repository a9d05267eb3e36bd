"""A workload for vLLM's AWQ layers, which are built and loaded here as its engine would."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from rocm_boost.bench.workloads import Job, reference, require
from rocm_boost.bench.workloads.inputs import Inputs
from rocm_boost.bench.workloads.vllm import _pack_nibbles

__all__ = ["layers"]

_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def layers(inputs: Inputs, *, m: int, n: int, k: int, group_size: int, count: int) -> Job:
    """`count` layers of one shape, uncompiled. Together they outgrow the card's cache."""
    host = require("vllm.model_executor.layers.quantization.auto_awq", "AutoAWQConfig")
    configs = require("vllm.config")
    engine = configs.VllmConfig(
        device_config=configs.DeviceConfig(inputs.device.type), compilation_config={"mode": 0}
    )
    os.environ.setdefault("VLLM_USE_TRITON_AWQ", "1")  # As the engine does on ROCm.
    config = host.AutoAWQConfig(4, group_size, zero_point=True, lm_head_quantized=False)
    x = inputs.normal(m, k)
    tensors, dense = checkpoint(inputs, n, k, group_size)
    loaded: dict[type, list[Any]] = {}

    def build() -> Any:
        return built_layer(config, n, k, inputs.dtype)

    with building(engine, inputs.device):
        first = build()

    def run() -> Tensor:
        # The method is asked for at each run, so that it meets the current patches.
        with configs.set_current_vllm_config(engine):
            method = type(config.get_quant_method(first, first.prefix))
        if method not in loaded:
            with building(engine, inputs.device):
                loaded[method] = [load(built_with(method), tensors) for _ in range(count)]
        return torch.cat([layer.quant_method.apply(layer, x) for layer in loaded[method]])

    def built_with(method: type) -> Any:
        with mock.patch.object(config, "get_quant_method", return_value=method(config)):
            return build()

    return Job(run, lambda: reference.linear(x, dense()).repeat(count, 1))


def checkpoint(inputs: Inputs, n: int, k: int, group_size: int) -> tuple[dict[str, Tensor], Any]:
    """A layer's tensors as AWQ stores them, and a function that gives its [n, k] in float64."""
    weights, zeros = inputs.below(16, k, n), inputs.below(16, k // group_size, n)
    scales = inputs.normal(*zeros.shape, std=0.2 * k**-0.5).abs()

    def dense() -> Tensor:
        groups = weights.view(-1, group_size, n).double()
        return groups.sub_(zeros[:, None]).mul_(scales[:, None]).view(k, n).T

    packed = {"qweight": _pack_nibbles(weights, _ORDER), "qzeros": _pack_nibbles(zeros, _ORDER)}
    return {**packed, "scales": scales}, dense


@contextlib.contextmanager
def building(engine: Any, device: torch.device) -> Iterator[None]:
    """What vLLM's layers expect while they are built: a configuration, a device and a rank."""
    ranks = require("vllm.distributed.parallel_state")
    group = ranks._TP or SimpleNamespace(rank_in_group=0, world_size=1)
    current = require("vllm.config").set_current_vllm_config(engine)
    with mock.patch.object(ranks, "_TP", group), current, device:
        yield


def built_layer(config: Any, n: int, k: int, dtype: torch.dtype) -> Any:
    linear = require("vllm.model_executor.layers.linear")
    options = {"params_dtype": dtype, "quant_config": config, "prefix": "layer"}
    return linear.ReplicatedLinear(k, n, bias=False, **options)


def load(layer: Any, tensors: Mapping[str, Tensor]) -> Any:
    for name, values in tensors.items():
        getattr(layer, name).data.copy_(values)
    layer.quant_method.process_weights_after_loading(layer)
    return layer
