"""Prints how far apart SmolLM2-135M's log-probabilities are: stock, boosted and in float32.

The text goes through vLLM's backend in three steps: a prompt, more of it after that cached
context, and one decoded token.
"""

import json

import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from rocm_boost.state import process
from tests.hosts.vllm.cpu_model import Model, without_a_gpu
from tests.rig import small_model
from tests.rig.boost import boosted

TEXT = "Ada keeps bees in Lisbon and Tom grows pears in Oslo. To buy honey, you must go to Lisbon."
STEPS = {"prompt": 9, "cached context": 11, "decode": 1}
"""Tokens. They are few because the interpreter is slow, but fill more than a page of 16."""
SITES = {"ROCM_ATTN": "vllm.rocm-attn", "TRITON_ATTN": "vllm.triton-attn"}


def distances(one, other):
    """The root mean square over the vocabulary and the tokens of each step."""
    parts = (one - other).split(list(STEPS.values()))
    return {step: float(p.square().mean().sqrt()) for step, p in zip(STEPS, parts, strict=True)}


def compare(backend, tokens, exact):
    model = Model(small_model.FOLDER, backend, "float16")
    stock = model.log_probabilities(tokens, STEPS.values())
    with boosted(arch="gfx1151", enable="paged-attention") as boost:
        ours = model.log_probabilities(tokens, STEPS.values())
        calls = process.tally("paged-attention", SITES[backend]).calls
    return {
        "calls": calls,
        "warnings": boost.warnings,
        "stock from exact": distances(stock, exact),
        "boosted from exact": distances(ours, exact),
        "boosted from stock": distances(ours, stock),
    }


def main():
    tokenizer = Tokenizer.from_file(str(small_model.FOLDER / "tokenizer.json"))
    tokens = torch.tensor(tokenizer.encode(TEXT).ids[: sum(STEPS.values())])
    with without_a_gpu():
        plain = AutoModelForCausalLM.from_pretrained(small_model.FOLDER, dtype=torch.float32)
        exact = plain(tokens[None]).logits[0].log_softmax(-1)
        print(json.dumps({backend: compare(backend, tokens, exact) for backend in SITES}))


if __name__ == "__main__":
    main()
