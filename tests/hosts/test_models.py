"""The repairs in real models: stock gives NaN, and patched matches the same model in float64."""

import diffusers
import pytest
import torch
import transformers
from diffusers.hooks import LayerSkipConfig, apply_layer_skip
from diffusers.models import attention_processor as processors
from transformers.models.qwen3_vl import configuration_qwen3_vl, modeling_qwen3_vl

from tests.rig.attention import assert_close, compiled, error
from tests.rig.boost import boosted, no_limits

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("faulty")]


@pytest.fixture
def fused_kernel_takes_3d_masks(monkeypatch):
    """A GPU's does, and HunyuanVideo 1.5 passes one. The CPU's wants a fourth dimension."""
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def as_on_a_gpu(*inputs, attn_mask=None, **options):
        mask = attn_mask[None] if attn_mask is not None and attn_mask.ndim == 3 else attn_mask
        return sdpa(*inputs, attn_mask=mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", as_on_a_gpu)


def normal(*shape):
    return torch.randn(shape).bfloat16()


def sharpened(model):
    """Default weights attend evenly and add little, which would hide a wrong attention."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            torch.nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
    return model


def qwen3_vl_tower():
    config = configuration_qwen3_vl.Qwen3VLVisionConfig(
        depth=1,
        hidden_size=144,
        num_heads=2,
        intermediate_size=16,
        out_hidden_size=16,
        patch_size=2,
        num_position_embeddings=16,
        deepstack_visual_indexes=[],
        attn_implementation="sdpa",
    )
    model, patches = sharpened(modeling_qwen3_vl.Qwen3VLVisionModel(config)), normal(24, 24)
    two_images = torch.tensor([[1, 4, 4], [1, 2, 4]])
    return model, lambda dtype: model(patches.to(dtype), two_images)[0]


def siglip():
    config = transformers.SiglipVisionConfig(
        num_hidden_layers=1,
        hidden_size=144,
        num_attention_heads=2,
        intermediate_size=16,
        image_size=8,
        patch_size=2,
        attn_implementation="sdpa",
    )
    model, pixels = sharpened(transformers.SiglipVisionModel(config)), normal(2, 3, 8, 8)
    return model, lambda dtype: model(pixels.to(dtype)).pooler_output


def pixart():
    model = diffusers.PixArtTransformer2DModel(
        num_attention_heads=2, num_layers=1, cross_attention_dim=144, sample_size=8
    )
    latents, text = normal(2, 4, 8, 8), normal(2, 5, 144)
    options = {
        "timestep": torch.zeros(2),
        "encoder_attention_mask": torch.arange(5) < torch.tensor([[5], [2]]),
        "added_cond_kwargs": {"resolution": None, "aspect_ratio": None},
    }
    sharpened(model)
    return model, lambda dtype: model(latents.to(dtype), text.to(dtype), **options).sample


def decoding(model, *latent_shape):
    latents = normal(*latent_shape)
    return model, lambda dtype: model.decode(latents.to(dtype)).sample


def autoencoder_kl():
    return decoding(diffusers.AutoencoderKL(block_out_channels=(288,)), 1, 4, 3, 3)


def wan_like(name):
    options = {"base_dim": 8, "dim_mult": [1, 34], "temperal_downsample": [False]}
    return decoding(getattr(diffusers, name)(num_res_blocks=0, **options), 1, 16, 2, 2, 3)


def hunyuan_like(name):
    model = getattr(diffusers, name)(
        latent_channels=4,
        block_out_channels=(68, 272),
        layers_per_block=1,
        spatial_compression_ratio=2,
        temporal_compression_ratio=1,
    )
    return decoding(model, 1, 4, 2, 2, 3)


def prepared(build):
    torch.manual_seed(0)
    model, run = build()
    model.eval().requires_grad_(False)
    exact = in_dtype(model.bfloat16(), run, torch.float64)
    return model, run, exact


def in_dtype(model, run, dtype):
    torch.nn.Module.to(model, dtype)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return run(dtype)


@pytest.mark.parametrize("build", [qwen3_vl_tower, siglip, pixart])
def test_a_model_of_head_dim_72(build):
    model, run, exact = prepared(build)
    rounding = error(in_dtype(model, run, torch.bfloat16), exact)
    assert run(torch.bfloat16).isnan().any()
    with boosted(arch="gfx1151") as boost:
        output = run(torch.bfloat16)
    assert boost.calls("vision-attention") > 0
    assert error(output, exact) < min(1.5 * rounding, 0.03)


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(autoencoder_kl, id="KL"),
        pytest.param(lambda: wan_like("AutoencoderKLWan"), id="Wan"),
        pytest.param(lambda: wan_like("AutoencoderKLQwenImage"), id="QwenImage"),
        pytest.param(lambda: hunyuan_like("AutoencoderKLHunyuanVideo15"), id="HunyuanVideo15"),
        pytest.param(lambda: hunyuan_like("AutoencoderKLHunyuanImageRefiner"), id="HunyuanImage"),
    ],
)
@pytest.mark.usefixtures("fused_kernel_takes_3d_masks")
def test_a_vae(build):
    model, run, exact = prepared(build)
    model.float()
    assert run(torch.float32).isnan().any()
    with boosted(arch="gfx1100", set="wide-heads.rows=4") as boost:
        assert_close(run(torch.float32), exact)
    assert boost.calls("wide-heads") > 0


def gemma4():
    config = transformers.Gemma4TextConfig(
        vocab_size=32,
        vocab_size_per_layer_input=32,
        hidden_size=32,
        hidden_size_per_layer_input=8,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
    )
    model = sharpened(transformers.Gemma4TextModel(config))
    return model, lambda _: model(torch.arange(12)[None], use_cache=False)[0]


def test_gemma_4_whose_global_layers_have_heads_of_512():
    """ROCm/legacy-rocm-build#6601"""
    model, run, exact = prepared(gemma4)
    model.float()
    assert run(torch.float32).isnan().any()
    with boosted(arch="gfx1151") as boost:
        assert_close(run(torch.float32), exact, slack=10)
    assert boost.calls("wide-heads") == 1


def test_a_compiled_transformers_model():
    """It spells the call `torch.nn.functional`, so Dynamo has to see through our `torch`."""
    model, run, exact = prepared(siglip)
    model.bfloat16()
    with boosted(arch="gfx1151") as boost:
        assert_close(compiled(run)(torch.bfloat16), exact, slack=3)
    assert boost.calls("vision-attention") == 1


def test_a_compiled_block_that_spells_it_nn_functional():
    from diffusers.models.autoencoders import autoencoder_kl_hunyuanimage_refiner as host

    def build():
        block, x = host.HunyuanImageRefinerAttnBlock(272), normal(1, 272, 1, 2, 3)
        return block, lambda dtype: block(x.to(dtype))

    block, run, exact = prepared(build)
    block.float()
    with boosted(arch="gfx1100") as boost:
        assert_close(compiled(run)(torch.float32), exact)
    assert boost.calls("wide-heads") == 1


@pytest.mark.parametrize("prepare", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_perturbed_attention_guidance_in_a_processor_that_calls_sdpa_itself(prepare):
    model, run, plain = prepared(pixart)
    skip = {"skip_attention": False, "skip_attention_scores": True, "skip_ff": False}
    apply_layer_skip(model, LayerSkipConfig([0], **skip))
    exact = run(torch.float64)
    model.bfloat16()
    with boosted(arch="gfx1151"):
        assert error(prepare(run)(torch.bfloat16), exact) < error(plain, exact) / 5


def sd_unet(**options):
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(16,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        mid_block_type=None,
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=8,
        **options,
    )
    latents, text = normal(1, 4, 4, 4), normal(1, 5, 8)
    return model, lambda dtype: model(latents.to(dtype), 0, text.to(dtype)).sample


def joint_layer(layer_type, processor, *, ahead=(), **options):
    """A layer that attends over image and text tokens together."""
    layer = layer_type(query_dim=16, heads=2, dim_head=8, processor=processor, **options)
    image, text = normal(1, 12, 16), normal(1, 5, 16)
    return layer, lambda dtype: layer(image.to(dtype), text.to(dtype), *ahead)[0]


DIRECT_CALLERS = {
    "SD 1.5": sd_unet,
    "SDXL": lambda: sd_unet(use_linear_projection=True, transformer_layers_per_block=2),
    "SD3": lambda: joint_layer(
        processors.Attention,
        processors.JointAttnProcessor2_0(),
        added_kv_proj_dim=16,
        context_pre_only=False,
    ),
    "CogVideoX": lambda: joint_layer(processors.Attention, processors.CogVideoXAttnProcessor2_0()),
    "Mochi": lambda: joint_layer(
        processors.MochiAttention,
        processors.MochiAttnProcessor2_0(),
        ahead=[torch.arange(5)[None] < 3],
        added_kv_proj_dim=16,
    ),
}


@pytest.mark.parametrize("family", DIRECT_CALLERS)
def test_every_call_of_a_processor_that_calls_sdpa_itself_is_reached(family, faulty):
    model, run, exact = prepared(DIRECT_CALLERS[family])
    model.bfloat16()
    run(torch.bfloat16)
    stock_calls = len(faulty)
    with boosted(enable="chunking", set=f"{no_limits('chunking')},chunking.rows=8") as boost:
        assert_close(run(torch.bfloat16), exact, slack=3)
    assert boost.calls("chunking") == stock_calls > 0
