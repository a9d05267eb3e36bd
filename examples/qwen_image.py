"""An ordinary Diffusers program: Qwen-Image-2.1's transformer on a 1536x1536 image.

It has two blocks with random weights, so that nothing is downloaded.
"""

import argparse
import statistics
import time

import torch
from diffusers import QwenImage21Transformer2DModel

SIDE = 96  # Tokens along one side of the image.
PROMPT = 32  # Tokens of text.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", help="where to save the output and the time of a step")
parser.add_argument("--device", default="cuda")
parser.add_argument("--heads", type=int, default=32, help="the real model has 32")
parser.add_argument("--steps", type=int, default=4)
options = parser.parse_args()

torch.manual_seed(0)
torch.set_grad_enabled(False)
torch.set_default_device(options.device)
model = QwenImage21Transformer2DModel(
    num_layers=2, num_attention_heads=options.heads, context_in_dim=64
)
# Untrained attention is a near-uniform average, which would leave no mark on the output.
model.modulation[1].weight.mul_(10)
for block in model.transformer_blocks:
    block.attn.norm_q.weight.mul_(3)
model.eval().bfloat16()

inputs = {
    "hidden_states": torch.randn(1, SIDE * SIDE, 64).bfloat16(),
    "encoder_hidden_states": torch.randn(1, PROMPT, 64).bfloat16(),
    "timestep": torch.tensor([0.5]),
    "img_shapes": [[(1, SIDE, SIDE)]],
    "img_mask": torch.arange(PROMPT + SIDE * SIDE // 4)[None] >= PROMPT,
}
seconds = []
for _ in range(options.steps):
    start = time.perf_counter()
    output = model(**inputs).sample.cpu()  # The copy waits for the GPU.
    seconds.append(time.perf_counter() - start)

warm = seconds[1:] or seconds
torch.save({"output": output, "seconds": statistics.median(warm)}, options.output)
