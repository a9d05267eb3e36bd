"""A call through SGLang's linear method, which every release has."""

import torch

from rocm_boost.bench.workloads import reference


class Linear(torch.nn.Module):
    def __init__(self, host, device="cpu", dtype=torch.bfloat16, *, n=24, k=40, bias=True):
        super().__init__()
        self.method = host.UnquantizedLinearMethod()
        self.generator = torch.Generator().manual_seed(0)
        self.options = {"device": device, "dtype": dtype}
        self.weight = torch.nn.Parameter(self.random(n, k), requires_grad=False)
        self.bias = self.random(n) if bias else None

    def random(self, *shape):
        return torch.randn(shape, generator=self.generator).to(**self.options)

    def input(self, *rows):
        return self.random(*rows, self.weight.size(1))

    def forward(self, x):
        return self.method.apply(self, x, self.bias)

    def check(self, x, through=None):
        actual = self(x) if through is None else through(x)
        expected = reference.project(self, x)
        assert (actual.shape, actual.dtype) == (expected.shape, x.dtype)
        assert (actual - expected).abs().max() < 1e-2 * expected.abs().max()

    def assert_stock(self, x):
        actual, expected = self(x), torch.nn.functional.linear(x, self.weight, self.bias)
        assert (actual.dtype, actual.requires_grad) == (expected.dtype, expected.requires_grad)
        assert torch.equal(actual, expected)
