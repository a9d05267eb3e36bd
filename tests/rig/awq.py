"""Real AWQ layers of vLLM, built under a real engine's configuration and loaded from tensors."""

import importlib

import pytest
import rig_int4_ops
import torch
from vllm import envs
from vllm.config import CompilationConfig, DeviceConfig, VllmConfig
from vllm.model_executor.layers.quantization import auto_awq

from rocm_boost.bench.workloads import vllm_awq
from rocm_boost.bench.workloads.inputs import Inputs
from rocm_boost.hosts.vllm import awq_cache_key, awq_limits, awq_method
from tests.rig import has_gpu

ON_A_STAND_IN_CARD = [
    pytest.mark.slow,
    pytest.mark.skipif(has_gpu(), reason="a real GPU is never disguised"),
]
STOCK, CONVERTED = auto_awq.AutoAWQLinearMethod, awq_method.AutoAWQMarlinLinearMethod
CPU = torch.device("cpu")
KERNEL_MODULE = importlib.import_module(awq_limits.KERNEL_MODULE)
rig_int4_ops.run_on_cpu(KERNEL_MODULE)


@pytest.fixture(autouse=True)
def new_vllm_process(monkeypatch):
    monkeypatch.setenv("VLLM_USE_TRITON_AWQ", "1")
    forget_layouts()
    yield
    forget_layouts()


def forget_layouts():
    envs.environment_variables.pop(awq_cache_key.FACTOR, None)


def engine(mode=0, **parts):
    parts.setdefault("compilation_config", CompilationConfig(mode=mode))
    return VllmConfig(device_config=DeviceConfig("cpu"), **parts)


def quantization(group_size=32, zero_point=True, lm_head=False):
    return auto_awq.AutoAWQConfig(4, group_size, zero_point, lm_head)


def built(under=None, n=16, k=128, dtype=torch.float16, **quantized):
    with vllm_awq.building(under or engine(), CPU):
        return vllm_awq.built_layer(quantization(**quantized), n, k, dtype)


def method_of(*args, **kwargs):
    return type(built(*args, **kwargs).quant_method)


def load(layer):
    """Returns the weights that it was given, in float64."""
    shape = (layer.output_size, layer.input_size, layer.quant_config.group_size)
    tensors, dense = vllm_awq.checkpoint(Inputs("cpu", layer.params_dtype), *shape)
    with vllm_awq.building(engine(), CPU):
        vllm_awq.load(layer, tensors)
    return dense()
