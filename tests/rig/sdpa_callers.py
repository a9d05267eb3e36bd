"""Each host's way into SDPA, behind SDPA's own arguments."""

import operator
from types import SimpleNamespace

import torch
from diffusers import FluxTransformer2DModel
from diffusers.hooks import LayerSkipConfig, apply_layer_skip
from diffusers.models import attention_dispatch, attention_processor
from transformers.integrations import sdpa_attention

LAYERS = [SimpleNamespace(num_key_value_groups=groups) for groups in range(8)]


def dispatcher(query, key, value, **options):
    """Diffusers' `dispatch_attention_fn`."""
    token_major = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return attention_dispatch.dispatch_attention_fn(*token_major, **options).transpose(1, 2)


def direct(query, key, value, **options):
    """The call that Diffusers' older processors make."""
    return attention_processor.F.scaled_dot_product_attention(query, key, value, **options)


def transformers(query, key, value, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    """The function behind `attn_implementation="sdpa"`, which chooses `enable_gqa` itself."""
    layer = LAYERS[operator.index(query.size(1) // key.size(1))]
    output, _ = sdpa_attention.sdpa_attention_forward(
        layer, query, key, value, attn_mask, scaling=scale, is_causal=is_causal
    )
    return output.transpose(1, 2)


def layer(head_dim, dtype=torch.bfloat16):
    """A layer of SD 1.5's kind, and an input for it."""
    torch.manual_seed(0)
    module = attention_processor.Attention(16, heads=2, dim_head=head_dim).to(dtype)
    return module, torch.randn(2, 20, 16, dtype=dtype)


def flux(head_dim, dtype=torch.bfloat16, *, perturbed=False):
    """A tiny Flux as a function of nothing; `perturbed` skips its first block's scores."""
    torch.manual_seed(0)
    model = FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=head_dim,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(head_dim - 8, 4, 4),
    )
    torch.nn.Module.to(model.bfloat16(), dtype).requires_grad_(False)
    if perturbed:
        model.transformer_blocks[0].attn.is_cross_attention = False  # The hook asks for this.
        skip = {"skip_attention": False, "skip_attention_scores": True, "skip_ff": False}
        apply_layer_skip(model, LayerSkipConfig([0], "transformer_blocks", **skip))
    shapes = {
        "hidden_states": (1, 16, 4),
        "encoder_hidden_states": (1, 4, 8),
        "pooled_projections": (1, 8),
        "img_ids": (16, 3),
        "txt_ids": (4, 3),
    }
    inputs = {name: torch.randn(shape).bfloat16().to(dtype) for name, shape in shapes.items()}
    timestep = torch.zeros(1, dtype=dtype)
    return lambda: model(**inputs, timestep=timestep, return_dict=False)[0]
