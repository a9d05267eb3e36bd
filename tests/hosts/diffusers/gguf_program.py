"""A FLUX from a GGUF file, with a LoRA and each kind of offloading. It needs peft and accelerate.

For each use it prints how many calls `gguf` took, and whether the result is the stock one.
"""

import json
import tempfile
from pathlib import Path

import accelerate
import gguf
import peft
import torch
from diffusers import FluxTransformer2DModel, GGUFQuantizationConfig
from diffusers.loaders.lora_pipeline import _maybe_dequantize_weight_for_expanded_lora
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests import rig
from tests.rig.boost import boosted

DEVICE = torch.device("cuda" if rig.has_gpu() else "cpu")
QUANTISED = {"attn.to_q.weight": "Q4_0", "attn.to_k.weight": "Q8_0", "proj_mlp.weight": "Q5_1"}


def save(folder):
    torch.manual_seed(0)
    model = FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    )
    model.save_config(folder)
    writer = gguf.GGUFWriter(folder / "flux.gguf", "flux")
    for name, weight in model.state_dict().items():
        kind = gguf.GGMLQuantizationType[QUANTISED.get(name.partition(".0.")[2], "F32")]
        writer.add_tensor(name, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def load(folder):
    return FluxTransformer2DModel.from_single_file(
        str(folder / "flux.gguf"),
        config=str(folder),
        quantization_config=GGUFQuantizationConfig(compute_dtype=torch.bfloat16),
        torch_dtype=torch.bfloat16,
    )


def step(model):
    torch.manual_seed(1)
    shapes = ((1, 6, 4), (1, 3, 32), (1, 32), (1,), (6, 3), (3, 3))
    return model(*(torch.rand(shape).to(DEVICE, torch.bfloat16) for shape in shapes)).sample


def with_lora(model):
    torch.manual_seed(2)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False))
    return model.to(DEVICE)


def lora(model):
    return step(with_lora(model))


@torch.enable_grad()
@sdpa_kernel(SDPBackend.MATH)  # A fused backward pass need not repeat its own bits.
def lora_training(model):
    with_lora(model).enable_gradient_checkpointing()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([g.flatten() for g in torch.autograd.grad(step(model).sum(), trained)])


def lora_that_widens_a_layer(model):
    layer = model.to(DEVICE).transformer_blocks[0].attn.to_q
    return _maybe_dequantize_weight_for_expanded_lora(model, layer)


def model_offload(model):
    model, hook = accelerate.cpu_offload_with_hook(model, DEVICE)
    step(model)
    hook.offload()
    return step(model)


def sequential_offload(model):
    return step(accelerate.cpu_offload(model, DEVICE))


def group_offload(model):
    model.enable_group_offload(DEVICE, offload_type="leaf_level", use_stream=rig.has_gpu())
    step(model)
    return step(model)


def outcome(use, folder):
    try:
        return use(load(folder)).tolist()
    except Exception as error:
        return repr(error)


@torch.no_grad()
def main(folder):
    save(folder)
    seen = {}
    uses = (lora, lora_training, lora_that_widens_a_layer)
    for use in (*uses, model_offload, sequential_offload, group_offload):
        expected = outcome(use, folder)
        with boosted(arch="gfx942", enable="gguf") as boost:
            is_same = outcome(use, folder) == expected
            error = expected if isinstance(expected, str) else None
            seen[use.__name__] = [boost.calls("gguf"), is_same, error, boost.warnings]
    print(json.dumps(seen))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
