"""chunking in Qwen-Image-2.1, the model that it was timed on."""

import pytest
import torch
from diffusers.models.transformers import transformer_qwenimage21 as qwen

from rocm_boost.bench.workloads.diffusers import qwen_attention
from rocm_boost.bench.workloads.inputs import Inputs
from tests.rig.attention import assert_close, fused_kernel, peak_bytes, rows
from tests.rig.boost import boosted, no_limits

SMALL = f"{no_limits('chunking')},chunking.rows=24"


def two_steps(dtype, text_mask=None):
    """A first step on 64 image tokens and 5 of text, then one with the text cached."""
    torch.manual_seed(0)
    model = qwen.QwenImage21Transformer2DModel(
        in_channels=4,
        num_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        context_in_dim=8,
        axes_dims_rope=(4, 6, 6),
    )
    torch.nn.Module.to(model.bfloat16(), dtype).requires_grad_(False)
    arguments = {
        "hidden_states": torch.randn(2, 64, 4).bfloat16().to(dtype),
        "encoder_hidden_states": torch.randn(2, 5, 8).bfloat16().to(dtype),
        "encoder_hidden_states_mask": text_mask,
        "timestep": torch.zeros(2),
        "img_shapes": [[(1, 8, 8)]] * 2,
        "img_mask": (torch.arange(5 + 16) >= 5).expand(2, -1),
        "kv_cache": qwen.QwenImage21KVCache(2),
    }
    steps = [model(**arguments, kv_cache_mode=mode).sample for mode in ("extract", "cached")]
    return torch.cat(steps, dim=1)


def test_both_steps_of_the_transformer_are_chunked(fused):
    with boosted(arch="gfx1201", set=SMALL) as boost:
        output = two_steps(torch.bfloat16)
    assert boost.calls("chunking") == 4
    assert rows(fused) == [5, 24, 24, 16] * 2 + [24, 24, 16] * 2
    assert_close(output, two_steps(torch.float64))


def test_a_padded_prompt_stays_stock():
    mask = torch.arange(5) < torch.tensor([[5], [3]])
    with boosted(arch="gfx1201", set=SMALL) as boost:
        output = two_steps(torch.bfloat16, mask)
    assert boost.calls("chunking") == 0
    assert torch.equal(output, two_steps(torch.bfloat16, mask))


@pytest.mark.parametrize("prefix", [0, 7])
def test_the_processor_matches_float64_and_its_peak_does_not_rise(prefix):
    inputs = Inputs("cpu", torch.bfloat16)
    job = qwen_attention(inputs, tokens=250, prefix=prefix, heads=2, batch=2)
    stock_peak = peak_bytes(job.run)
    with boosted(arch="gfx1151", set=SMALL) as boost:
        assert_close(job.run(), job.reference())
        assert peak_bytes(job.run) <= stock_peak
    assert boost.calls("chunking") == 2


@torch.no_grad()
@pytest.mark.slow
def test_the_processor_meets_the_default_gate():
    """32 heads of 128 and 8,192 tokens. The kernel hands its queries back, to spare the CPU."""
    layer = qwen.QwenImage21Attention(dim=2, heads=32, dim_head=128).bfloat16()
    layer.norm_q = layer.norm_k = torch.nn.Identity()
    assert type(layer.processor) is qwen.QwenImage21AttnProcessor
    x = torch.randn(1, 8192, 2, dtype=torch.bfloat16)
    with boosted(arch="gfx1151") as boost, fused_kernel(lambda query: query) as seen:
        output = layer(x)
    assert (boost.calls("chunking"), boost.calls("kv-layout")) == (1, 0)
    assert [tuple(query.shape) for query in seen] == [(1, 32, 512, 128)] * 16
    assert torch.equal(output, layer.to_out[0](layer.to_q(x)))
