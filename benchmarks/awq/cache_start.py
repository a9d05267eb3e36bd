"""One start of the engine for `cache`. It imports at once, and starts when stdin is closed."""

import json
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any


def uninstall() -> None:
    sys.meta_path[:] = [each for each in sys.meta_path if not hasattr(each, "is_rocm_boost_finder")]
    for name in [name for name in sys.modules if name.startswith("rocm_boost")]:
        del sys.modules[name]
    sys.modules["rocm_boost"] = None  # Importing it now fails.


def handicap(way: str, times: int) -> None:
    """The trial is real, but its verdict must not depend on this card or on the other engines."""
    from rocm_boost.hosts.vllm.awq_seeded import SeededLayer

    once = getattr(SeededLayer, way)
    setattr(SeededLayer, way, lambda call: [once(call) for _ in range(times)][-1])


def keep_stock(block: str) -> None:
    """As a lack of memory would, or a verdict that arrives late."""
    from rocm_boost.hosts.vllm import awq_limits

    def of_layer(host: Any, config: Any, layer: Any, real: Any = awq_limits.of_layer) -> Any:
        return "kept" if block in layer.prefix else real(host, config, layer)

    awq_limits.of_layer = of_layer


def drop_our_factor() -> None:
    from rocm_boost.hosts.vllm.awq_cache_key import CacheKey

    CacheKey.note_converted = lambda *_: None


CHANGES: dict[str, Callable[[], None]] = {
    "wins": lambda: handicap("stock", 10),
    "loses": lambda: handicap("converted", 30),
    "first-stock": lambda: keep_stock("layers.0."),
    "second-stock": lambda: keep_stock("layers.1."),
    "no-factor": drop_our_factor,
}


def generate(model: str, stand_ins: bool) -> dict[str, Any]:
    from vllm import LLM, SamplingParams

    from benchmarks.engine.worker import engine_options
    from rocm_boost.bench.models.llama import FEW_SEQUENCES

    options = engine_options(None, FEW_SEQUENCES, stand_ins, jit_warm_up=False)
    options["compilation_config"]["cudagraph_capture_sizes"] = [4]
    if stand_ins:  # Qwen3 could otherwise call a compiled op for it.
        options["kernel_config"]["ir_op_priority"]["rotary_embedding"] = ["native"]
    small = {"max_model_len": 512, "kv_cache_memory_bytes": 2**26, "gpu_memory_utilization": 0.02}
    llm = LLM(model, **options | small | {"load_format": "auto", "max_num_batched_tokens": 512})
    prompts = [{"prompt_token_ids": list(range(first, first + 20))} for first in (5, 105, 205, 305)]
    sampling = SamplingParams(
        max_tokens=4, temperature=0, logprobs=0, ignore_eos=True, detokenize=False
    )
    answers = [each.outputs[0] for each in llm.generate(prompts, sampling, use_tqdm=False)]
    (methods,) = llm.apply_model(
        lambda model: [type(m.quant_method) for m in model.modules() if hasattr(m, "qweight")]
    )
    return {
        "layouts": "".join("c" if "Marlin" in each.__name__ else "s" for each in methods),
        "tokens": [
            [(t, step[t].logprob) for t, step in zip(a.token_ids, a.logprobs, strict=True)]
            for a in answers
        ],
    }


def main() -> None:
    model, result, *changes = sys.argv[1:]
    if "uninstalled" in changes:
        uninstall()
    from benchmarks.awq import stand_ins

    # isort: split
    import vllm.v1.worker.gpu_worker  # noqa: F401
    from vllm.compilation.counter import compilation_counter as counter

    for change in CHANGES.keys() & changes:
        CHANGES[change]()
    sys.stdin.read()
    try:
        found = generate(model, stand_ins.IN_USE)
    except Exception as error:
        traceback.print_exc()
        found = {"error": f"{type(error).__name__}: {error}"[:200]}
    found["loaded"] = counter.num_aot_artifacts_loaded + counter.num_compiled_artifacts_loaded
    Path(result).write_text(json.dumps(found), encoding="utf-8")


if __name__ == "__main__":
    main()
