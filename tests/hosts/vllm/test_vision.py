"""vLLM's vision SDPA, through the custom op that its models call."""

from types import SimpleNamespace

import pytest
import torch
from vllm.v1.attention.ops import vit_attn_wrappers

from rocm_boost.state import process
from tests.rig.attention import (
    Graphs,
    assert_close,
    compiled,
    faulty_kernel,
    kernel_that_does_not_launch,
    reference,
    tensors,
)
from tests.rig.boost import boosted
from tests.rig.rocm_torch import rocm_torch

BOUNDS = [0, 13, 20]


@pytest.fixture(scope="module", autouse=True)
def op_on_the_cpu():
    """vLLM registers its ops for the GPU alone."""
    with torch.library._scoped_library("vllm", "IMPL") as library:
        if not torch._C._dispatch_has_kernel_for_dispatch_key("vllm::torch_sdpa_wrapper", "CPU"):
            library.impl("torch_sdpa_wrapper", vit_attn_wrappers.torch_sdpa_wrapper, "CPU")
        yield


def two_images(query, key, value):
    bounds = torch.tensor(BOUNDS, dtype=torch.int32)
    token_major = (tensor.transpose(1, 2).contiguous() for tensor in (query, key, value))
    return vit_attn_wrappers.vit_torch_sdpa_wrapper(*token_major, 0.2, bounds).transpose(1, 2)


def expected(inputs):
    image = torch.arange(BOUNDS[-1]) < BOUNDS[1]
    return reference(*(t.cpu() for t in inputs), image[:, None] == image, scale=0.2)


@pytest.mark.parametrize("prepare", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_the_repair_and_its_kill_switch_work_behind_the_op(prepare, faulty):
    inputs, call = tensors(72, batch=1), prepare(two_images)
    assert call(*inputs).isnan().all()
    with boosted(arch="gfx1151") as boost:
        assert_close(call(*inputs), expected(inputs))
    assert boost.calls("vision-attention") == 2
    with boosted(arch="gfx1151", disable="vision-attention"):
        assert call(*inputs).isnan().all()


@pytest.mark.parametrize(
    ("patch", "head_dim", "fault"),
    [("wide-heads", 288, faulty_kernel), ("attention-fallback", 64, kernel_that_does_not_launch)],
)
def test_the_other_repairs(patch, head_dim, fault):
    inputs = tensors(head_dim, batch=1)
    with rocm_torch("gfx1151"), fault(), boosted() as boost:
        assert_close(two_images(*inputs), expected(inputs))
    assert boost.calls(patch) == 2


def siglip_layer(host, x):
    """MiniCPM-V's tower calls SDPA itself when it has a mask."""
    layer = SimpleNamespace(
        qkv_proj=lambda x: (x.repeat(1, 1, 3), None),
        out_proj=lambda x: (x, None),
        num_heads_per_partition=2,
        head_dim=72,
        scale=0.2,
    )
    return host.Idefics2VisionAttention.forward(layer, x, x.new_zeros(1, 1, 20, 20))


def test_a_model_that_calls_sdpa_itself_is_repaired_but_never_in_vllms_cached_graphs(faulty):
    from vllm.model_executor.models import idefics2_vision_model as host

    heads = tensors(72, batch=1)[0]
    x, graphs = heads.transpose(1, 2).flatten(2), Graphs()
    assert siglip_layer(host, x).isnan().all()
    with boosted(arch="gfx1151") as boost:
        output = siglip_layer(host, x).unflatten(2, (2, 72)).transpose(1, 2)
        attend = host.F.scaled_dot_product_attention
        compiled(lambda x: attend(x, x, x), backend=graphs)(heads)
    assert_close(output, reference(heads, heads, heads, scale=0.2))
    assert process.tally("vision-attention", "torch.sdpa").calls == 1
    assert boost.warnings == []
    assert graphs == [[torch.nn.functional.scaled_dot_product_attention]]


def test_our_kernel_takes_each_image(device):
    inputs = tensors(72, batch=1, device=device)
    with boosted(enable="attention-kernel") as boost:
        assert_close(two_images(*inputs).cpu(), expected(inputs))
    assert boost.calls("attention-kernel") == 2
