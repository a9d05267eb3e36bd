"""What the trials of `moe-tile` cost a starting server, and what they choose.

    python -m benchmarks.moe [--fp8]

The model has two layers of Qwen3-30B-A3B's shape, with random weights. Every layer of a model
shares the same trials. On an NVIDIA GPU, set RIG_CARD and ROCM_BOOST_ARCH to a Radeon's name.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

os.environ["ROCM_BOOST_HOME"] = tempfile.mkdtemp()
os.environ["ROCM_BOOST_DISABLE"] = "paged-attention,prefill-tile,unified-tile"

from benchmarks.engine.worker import engine_options
from benchmarks.moe import stand_ins

# isort: split
from vllm import LLM, SamplingParams

from rocm_boost.state import process
from rocm_boost.tuning import store
from rocm_boost.tuning.results import STOCK

QWEN3_30B_A3B = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "torch_dtype": "float16",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 2,
    "vocab_size": 151936,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def start(*, is_fp8: bool) -> LLM:
    folder = Path(tempfile.mkdtemp())
    quantised = {"quantization_config": FP8, "torch_dtype": "bfloat16"} if is_fp8 else {}
    (folder / "config.json").write_text(json.dumps(QWEN3_30B_A3B | quantised), encoding="utf-8")
    options = engine_options(None, 64, stand_ins.IN_USE, jit_warm_up=False)
    options["max_model_len"] = 4096
    # One size in each of the classes that a default server captures.
    options["compilation_config"]["cudagraph_capture_sizes"] = [1, 8, 32, 512]
    return LLM(str(folder), **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fp8", action="store_true", help="block-FP8 experts and dense layers")
    engine = start(is_fp8=parser.parse_args().fp8)
    at_start = process.trial_seconds
    print(f"Trials took {at_start:.1f} s of the start")
    sampling = SamplingParams(max_tokens=8, ignore_eos=True, detokenize=False)
    engine.generate([{"prompt_token_ids": list(range(2000))}], sampling, use_tqdm=False)
    print(f"Trials took {process.trial_seconds - at_start:.1f} s of the first long prompt")
    print(f"Calls that moe-tile took: {process.calls('moe-tile')}")
    for key, result in store.current().all().items():
        stock, chosen = result.ms(STOCK), result.choice and result.ms(result.choice)
        gain = f"{stock / chosen:.2f}x" if stock and chosen else "untimed"
        dropped = f"; {len(result.dropped)} dropped" if result.dropped else ""
        print(f"{key.site}: {key.label}: {gain}, {result.choice}{dropped}")


if __name__ == "__main__":
    main()
