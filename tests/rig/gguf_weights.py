"""GGUF weights of random blocks, and what Diffusers' own code makes of them."""

import inspect

import gguf
import torch
from diffusers.quantizers.gguf import utils as host

HOSTS_TYPES = [quant_type.name for quant_type in host.dequantize_functions]


def random_bytes(quant_type, rows, columns, device="cpu"):
    """With scales of every size: denormal ones, and those whose products overflow, and NaN."""
    values, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[quant_type]]
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (rows * columns // values, nbytes), generator=generator)
    return blocks.to(device, torch.uint8).view(rows, -1)


def parameter(data, quant_type):
    return host.GGUFParameter(data, quant_type=gguf.GGMLQuantizationType[quant_type])


def stock(data, quant_type, dtype=None):
    weight = inspect.unwrap(host.dequantize_gguf_tensor)(parameter(data, quant_type))
    return weight.to(dtype or weight.dtype)


def assert_same_bits(actual, expected):
    """A zero's sign counts. A NaN's sign and payload do not: they differ between devices."""
    assert (type(actual), actual.dtype) == (type(expected), expected.dtype)
    assert (actual.shape, actual.stride()) == (expected.shape, expected.stride())
    assert torch.equal(actual.isnan(), expected.isnan())
    ours, theirs = (x.masked_fill(x.isnan(), 0).view(torch.uint8) for x in (actual, expected))
    assert torch.equal(ours, theirs)
