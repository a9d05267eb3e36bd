"""The convolution patches in SGLang's Wan VAE, which they reach at torch's own site."""

import pytest
import torch

from rocm_boost.state import process
from tests.hosts import round_trip
from tests.hosts.sglang.test_sdpa import vae

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("method", ["conv2d", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("order", "dtype"),
    [(torch.contiguous_format, torch.bfloat16), (torch.channels_last_3d, torch.float32)],
    ids=["bfloat16", "float32-channels-last"],
)
def test_it_matches_stock(order, dtype, method, device):
    """SGLang's loader can lay the weights out with channels last, and the inputs then follow."""
    host = vae("wanvae")

    def make():
        config = host.WanVAEConfig(use_parallel_encode=False, use_parallel_decode=False)
        config.arch_config.base_dim, config.arch_config.num_res_blocks = 8, 1
        model = host.AutoencoderKLWan(config)
        for layer in model.modules():
            if isinstance(layer, torch.nn.Conv3d):
                layer.to(memory_format=order)
        return model

    round_trip.compare(make, (1, 3, 9, 16, 24), device, dtype, method)
    assert process.tally("conv3d", "torch.conv3d").calls == process.calls("conv3d")
