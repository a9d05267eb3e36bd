"""Seeded operands of a 3-D convolution, and its answer in float64."""

import contextlib
import itertools
import math

import torch
import torch.nn.functional as F

from rocm_boost.ops.conv_geometry import Geometry

PLAIN = Geometry()


def operands(sizes, outputs, kernel=(3, 3, 3), dtype=torch.bfloat16, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    shapes = (sizes, (outputs, sizes[1], *kernel), (outputs,))
    x, weight, bias = (torch.randn(shape, generator=generator) for shape in shapes)
    weight /= math.sqrt(weight[0].numel())
    return [tensor.to(device, dtype) for tensor in (x, weight, bias)]


def exact(x, weight, bias=None, geometry=PLAIN):
    """One product for each tap, so that no convolution of torch's, or of ours, takes part."""
    stride, (back, rows, columns), dilation, causal_padding = geometry
    x = F.pad(x.double(), (columns, columns, rows, rows, back + causal_padding, back))
    total = 0 if bias is None else bias.double().view(-1, 1, 1, 1)
    for tap in itertools.product(*map(range, weight.shape[2:])):
        axes = zip(tap, x.shape[2:], weight.shape[2:], stride, dilation, strict=True)
        under = [slice(at * gap, n - (k - 1 - at) * gap, step) for at, n, k, step, gap in axes]
        factors = weight[(..., *tap)].double(), x[(..., *under)]
        total = total + torch.einsum("kc,ncdhw->nkdhw", *factors)
    return total


def error_of(output, expected):
    return ((output.double() - expected).norm() / expected.norm()).item()


@contextlib.contextmanager
def tf32(is_allowed):
    torch.backends.cudnn.allow_tf32 = is_allowed
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = True
