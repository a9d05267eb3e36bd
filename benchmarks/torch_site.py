"""What the sites `torch.sdpa` and `torch.conv3d` cost a program whose calls they decline.

    python -m benchmarks.torch_site [--conv3d]

It runs as on a gfx1100, on the GPU if there is one. The calls are real and tiny, so that Python
sets the pace and the whole cost shows. Exits with 1 if a cost of `torch.sdpa` is over its limit.
"""

from __future__ import annotations

import argparse
import functools
import operator
import statistics
import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace

import torch
import transformers
from transformers.integrations import sdpa_attention

from benchmarks.interleaved import DEVICE, hardware
from rocm_boost import runtime
from rocm_boost.hardware import devices
from rocm_boost.patches import PATCHES
from rocm_boost.settings import Settings
from rocm_boost.state import process
from rocm_boost.tuning import timer

LIMIT_MICROSECONDS, LIMIT_SLOWDOWN = 12, 0.02
TOKENS = 12
MODES = {
    "stock": runtime.STOPPED,
    "default": runtime.read_settings({"ROCM_BOOST_ARCH": "gfx1100"}),
    "without torch.sdpa": runtime.read_settings(
        {"ROCM_BOOST_ARCH": "gfx1100", "ROCM_BOOST_DISABLE": "torch.sdpa"}
    ),
}
SMOLLM2_135M = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
}


def paired(
    sample: Callable[[], float],
    modes: Mapping[str, Settings],
    rounds: int,
    compare: Callable[[float, float], float],
) -> dict[str, float]:
    """Each mode against stock in the same round, as a median: a machine's speed drifts."""
    times: dict[str, list[float]] = {mode: [] for mode in modes}
    for number in range(rounds):
        for mode in list(modes)[:: 1 if number % 2 else -1]:
            with runtime.using(modes[mode]):
                times[mode].append(sample())
    if any(process.calls(patch.name) for patch in PATCHES):
        sys.exit("a patch took a call that was meant to be declined")
    stock = times.pop("stock")
    medians = {mode: statistics.median(map(compare, found, stock)) for mode, found in times.items()}
    return {"stock": statistics.median(stock), **medians}


def best_of(count: int, call: Callable[[], object], repeats: int) -> float:
    """Whatever else the machine does can only add time."""
    device = devices.get(0 if DEVICE == "cuda" else devices.CPU)
    return min(timer.sample(call, device, repeats).seconds for _ in range(count))


def single_calls() -> float:
    dtype = torch.float16 if DEVICE == "cuda" else torch.float32
    query = torch.randn(1, 2, 1, 64, dtype=dtype, device=DEVICE)
    key = torch.randn(1, 1, 8, 64, dtype=dtype, device=DEVICE)
    layer, sdpa = (
        SimpleNamespace(num_key_value_groups=2),
        torch.nn.functional.scaled_dot_product_attention,
    )
    calls = {
        "own call": lambda: sdpa(query, query, query),
        "own call, as ComfyUI's": lambda: sdpa(
            query, query, query, attn_mask=None, dropout_p=0.0, is_causal=False
        ),
        "own call, scaled and grouped": lambda: sdpa(query, key, key, scale=0.2, enable_gqa=True),
        "through Transformers": lambda: sdpa_attention.sdpa_attention_forward(
            layer, query, key, key, None, scaling=0.2, is_causal=False
        ),
    }
    print(f"{'microseconds':48}{'stock':>8}{'more':>8}{'more without torch.sdpa':>25}")
    worst = 0.0
    for grad_mode in (torch.no_grad, torch.inference_mode):
        for title, call in calls.items():
            with grad_mode():
                found = paired(functools.partial(best_of, 20, call, 40), MODES, 21, operator.sub)
            stock, default, without = (seconds * 1e6 for seconds in found.values())
            print(f"{f'{title}, {grad_mode.__name__}':48}{stock:8.1f}{default:8.1f}{without:25.1f}")
            worst = max(worst, default)
    return worst


@torch.no_grad()
def convolutions() -> None:
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d

    modes = {mode: MODES[mode] for mode in ("stock", "default")}
    video = torch.randn(1, 2, 3, 4, 4, device=DEVICE)
    print(f"{'microseconds':48}{'stock':>8}{'more':>8}")
    for kind in (torch.nn.Conv3d, WanCausalConv3d):
        call = functools.partial(kind(2, 2, 3, padding=1).to(DEVICE), video)
        found = paired(functools.partial(best_of, 20, call, 40), modes, 21, operator.sub)
        stock, default = (seconds * 1e6 for seconds in found.values())
        print(f"{kind.__name__:48}{stock:8.1f}{default:8.1f}")


def generation() -> float:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMOLLM2_135M)).eval()
    model.to(torch.bfloat16 if DEVICE == "cuda" else torch.float32)
    prompt = torch.randint(1000, (1, 16), device=DEVICE)

    def generate(tokens: int) -> None:
        limits = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.generate(prompt, **limits, do_sample=False, pad_token_id=0)

    def sample() -> float:
        generate(1)  # A change of settings starts afresh, as a program does only once.
        return best_of(1, functools.partial(generate, TOKENS), 1)

    generate(TOKENS)
    found = paired(sample, MODES, 61, operator.truediv)
    stock, default, without = found.values()
    print(f"generate, SmolLM2-135M's shape: {stock / TOKENS * 1e3:.1f} ms a token in stock")
    print(f"{default - 1:+.1%} by default, {without - 1:+.1%} without torch.sdpa")
    return default - 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--conv3d", action="store_true", help="that site, and not torch.sdpa")
    options = parser.parse_args()
    print(hardware().partition(":")[0], f"with Transformers {transformers.__version__}")
    if options.conv3d:
        convolutions()
        sys.exit()
    costs = single_calls(), generation()
    sys.exit(int(costs[0] > LIMIT_MICROSECONDS or costs[1] > LIMIT_SLOWDOWN))
