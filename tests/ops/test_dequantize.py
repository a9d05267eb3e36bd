"""The dequantising kernel, and the product that is built on it."""

import pytest
import torch

from rocm_boost.ops import dequantize
from tests.rig.int4 import random_weight
from tests.rig.launches import assert_close


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("zeros", ["packed", "plain", "constant"])
def test_each_weight_is_rounded_once(dtype, zeros, device):
    weight, exact = random_weight(16, 2048 + 64, 32, dtype, zeros, device)
    out = torch.full((11, 2048 + 128), 9, dtype=dtype, device=device)
    dequantize.dequantize(weight, 3, out[:10, : 2048 + 64])
    assert torch.equal(out[:10, : 2048 + 64], exact[3:13].to(dtype))
    assert (out[10:] == 9).all()
    assert (out[:, 2048 + 64 :] == 9).all()


@pytest.mark.parametrize("rows", [40, 16, 7])
def test_a_product_in_slabs_of_padded_rows(rows, device):
    weight, exact = random_weight(40, 128, 64, torch.float16, "packed", device)
    padded = (torch.cat([each, each], 1)[:, : each.size(1)] for each in weight)
    x, out = torch.randn(5, 256).half().to(device)[:, :128], exact.new_zeros(5, 40).half()
    weight = dequantize.Int4Weight(*padded)
    for _ in range(2):  # A GPU repeats its launches from a cache.
        dequantize.linear(x, weight, x.new_empty(rows, 128), out.zero_())
        assert_close(out, x.double() @ exact.T)


@pytest.mark.parametrize(
    ("n", "k"), [(28672, 4096), (4096, 14336), (8200, 4096), (152064, 8192), (8, 96), (264, 29568)]
)
@pytest.mark.parametrize("mib", [1, 64])
def test_a_slab_keeps_to_its_bound_and_makes_good_use_of_it(n, k, mib):
    packed, scales = torch.empty(n, k // 8, device="meta"), torch.empty(n, 1, device="meta").half()
    slab = dequantize.new_slab(dequantize.Int4Weight(packed, scales, 8), mib * 2**20)
    nbytes = 2 * len(slab) * slab.stride(0)
    assert slab.size(1) == k
    assert min(2 * n * k, mib * 2**20 // 3) <= nbytes <= mib * 2**20
    assert 2 * slab.stride(0) % 2048


@pytest.mark.gpu
def test_a_captured_product_of_real_size_takes_only_its_slab():
    weight, exact = random_weight(28672, 4096, 128, torch.float16, "packed", "cuda")
    x, out = (torch.randn(512, size, device="cuda").half() for size in (4096, 28672))

    def product():
        dequantize.linear(x, weight, dequantize.new_slab(weight, 64 * 2**20), out)

    product()
    torch.cuda.reset_peak_memory_stats()
    product()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 64 * 2**20
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        product()
    x.normal_()
    graph.replay()
    assert_close(out, x.double() @ exact.T)
