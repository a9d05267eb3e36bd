"""The repairs in SGLang's own code: its VAEs, which call SDPA themselves, and its SDPA backend."""

import importlib
import importlib.util
import re
import sys
from unittest import mock

import pytest
import torch

from rocm_boost import installed
from rocm_boost.hosts import sglang
from tests.rig.attention import (
    assert_close,
    compiled,
    faulty_kernel,
    kernel_that_does_not_launch,
    reference,
    tensors,
)
from tests.rig.boost import boosted
from tests.rig.rocm_torch import rocm_torch

pytestmark = pytest.mark.slow

RUNTIME = "sglang.multimodal_gen.runtime"
VAE_LAYERS = {
    "wanvae": lambda host: (host.WanAttentionBlock(384), (1, 384, 2, 3, 3)),
    "autoencoder_kl_qwenimage": lambda host: (host.QwenImageAttentionBlock(384), (1, 384, 1, 3, 3)),
    "hunyuanvae": lambda host: (host.HunyuanVAEAttention(32, 1, 512, 1e-6, 4, True), (1, 9, 32)),
}
NOT_FOR_AMD = r"sglang\.(multimodal_gen\.test|test|srt\.hardware_backend)\..+"


def vae(name):
    with pytest.MonkeyPatch.context() as patch:
        if "sgl_kernel" not in sys.modules and not importlib.util.find_spec("sgl_kernel"):
            patch.setitem(sys.modules, "sgl_kernel", mock.Mock())  # No test calls these ops.
        return importlib.import_module(f"{RUNTIME}.models.vaes.{name}")


def backend(query, key, value):
    host = importlib.import_module(f"{RUNTIME}.layers.attention.backends.sdpa")
    layer = host.SDPAImpl(query.size(1), query.size(3), False, query.size(3) ** -0.5)
    return layer.forward(*(t.transpose(1, 2) for t in (query, key, value)), None).transpose(1, 2)


def by_a_name_of_its_own(query, key, value):
    return vae("hunyuan3d_vae").CrossAttentionProcessor()(None, query, key, value)


@pytest.mark.parametrize("prepare", [lambda f: f, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", VAE_LAYERS)
@torch.no_grad()
def test_a_vaes_attention(name, prepare):
    """ROCm/legacy-rocm-build#6601"""
    torch.manual_seed(0)
    layer, shape = VAE_LAYERS[name](vae(name))
    x = torch.randn(shape)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = layer.double()(x.double())
    with faulty_kernel():
        assert layer.float()(x).isnan().all()
        with boosted(arch="gfx1151") as boost:
            assert_close(prepare(layer)(x), expected)
    assert (boost.calls("wide-heads"), boost.warnings) == (1, [])


@pytest.mark.parametrize("call", [backend, by_a_name_of_its_own])
@pytest.mark.parametrize(
    ("patch", "head_dim", "fault"),
    [
        ("vision-attention", 72, faulty_kernel),
        ("wide-heads", 512, faulty_kernel),
        ("attention-fallback", 64, kernel_that_does_not_launch),
    ],
)
def test_every_repair(patch, head_dim, fault, call):
    inputs = tensors(head_dim)
    call(*inputs)  # Imports the host, which must not see the stand-in card.
    with rocm_torch("gfx1151"), fault(), boosted() as boost:
        assert_close(call(*inputs), reference(*inputs))
    assert boost.calls(patch) == 1


def test_the_site_covers_every_module_that_calls_sdpa():
    root, site = installed.folder("sglang"), sglang.SDPA
    callers = [
        ".".join(path.relative_to(root.parent).with_suffix("").parts)
        for path in root.rglob("*.py")
        if b"scaled_dot_product_attention(" in path.read_bytes()
    ]
    assert sum(".vaes." in name for name in callers) >= len(VAE_LAYERS)
    assert [
        n for n in callers if not re.fullmatch(f"{site.further_modules}|{NOT_FOR_AMD}", n)
    ] == []
