"""vLLM's engine, with compile and graphs, serving one request at a time."""

from __future__ import annotations

import itertools
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import vllm.config
from torch import Tensor
from vllm import LLM, SamplingParams

from rocm_boost.bench.models import job, llama
from rocm_boost.hardware.devices import Device
from rocm_boost.tuning import timer

_SPARE_TOKENS = 1000
_FEWEST_TOKENS, _MOST_TOKENS = 8, 128
_DECODE_SECONDS = 1.0
_CHECKED_TOKENS, _FORCED_TOKEN = 3, 1000
_numbers = itertools.count()


def requests(device: Device, *, layers: int, contexts: Sequence[int]) -> list[job.Job]:
    # The engine stays in this process, whose calls, trials and memory are counted.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    folder = tempfile.mkdtemp()
    config = llama.CONFIG | {"num_hidden_layers": layers}
    Path(folder, "config.json").write_text(json.dumps(config), encoding="utf-8")
    llm = LLM(folder, **options(layers, max(contexts)))
    with torch.inference_mode():
        llm.apply_model(llama.fill_weights)
    prompts = [Prompt(llm, context, device) for context in contexts]
    return [job.Job(prompt.log_probabilities, prompt.seconds) for prompt in prompts]


def options(layers: int, context: int) -> dict[str, Any]:
    tokens = context + _SPARE_TOKENS
    found = llama.engine_options(tokens, llama.cache_bytes(layers, tokens + _SPARE_TOKENS))
    if hasattr(getattr(vllm.config, "KernelConfig", None), "enable_jit_warmup"):
        # It takes a minute, mostly for kernels that these requests never reach.
        found["kernel_config"] = {"enable_jit_warmup": False}
    return found | {"max_logprobs": -1}


class Prompt:
    def __init__(self, llm: Any, context: int, device: Device) -> None:
        self._llm, self._prompt, self._device = llm, llama.prompt(context), device
        self._tokens = _FEWEST_TOKENS

    def log_probabilities(self) -> Tensor:
        """Of the whole vocabulary, after the prompt and after each decoded token.

        Rounding can change the likeliest token, and all after it. So the answer is forced.
        """
        sampling = _sampling(_CHECKED_TOKENS, logprobs=-1, allowed_token_ids=[_FORCED_TOKEN])
        (answer,) = self._llm.generate([self._prompt], sampling, use_tqdm=False)
        found = torch.full((_CHECKED_TOKENS, llama.CONFIG["vocab_size"]), torch.nan)
        for row, step in zip(found, answer.outputs[0].logprobs, strict=True):
            row[list(step)] = torch.tensor([entry.logprob for entry in step.values()])
        return found - found.mean(1, keepdim=True)  # What they all share would hide a difference.

    def seconds(self) -> tuple[float, float]:
        """Until the first token, and for each one after it."""
        first, each = self._request()
        return (
            (first, each) if first + each * _FEWEST_TOKENS >= job.SLOW_SECONDS else self._request()
        )

    def _request(self) -> tuple[float, float]:
        engine, tokens = self._llm.llm_engine, self._tokens
        arrivals: list[float] = []
        timer.wait_for(self._device)
        start = timer.clock()
        engine.add_request(f"timed-{next(_numbers)}", self._prompt, _sampling(tokens))
        while engine.has_unfinished_requests():
            for answer in engine.step():
                arrivals += [timer.clock()] * (len(answer.outputs[0].token_ids) - len(arrivals))
        if len(arrivals) != tokens:
            raise RuntimeError(f"vLLM gave {len(arrivals)} of {tokens} tokens")
        each = (arrivals[-1] - arrivals[0]) / (tokens - 1)
        self._tokens = max(_FEWEST_TOKENS, min(_MOST_TOKENS, int(_DECODE_SECONDS / each)))
        return arrivals[0] - start, each


def _sampling(tokens: int, **more: Any) -> Any:
    return SamplingParams(
        max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False, **more
    )
