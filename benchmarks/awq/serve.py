"""What does an AWQ model gain in vLLM's real engine, and how long do its trials take?

    python -m benchmarks.awq.serve
    ROCM_BOOST_DISABLE=awq python -m benchmarks.awq.serve

The model has Llama-3.2-1B's layers and dummy weights. Give it an empty ROCM_BOOST_HOME to see the
trials. On an NVIDIA GPU, set RIG_CARD and ROCM_BOOST_ARCH to a card such as gfx1151.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from benchmarks.awq import stand_ins

# isort: split
from vllm import LLM

from benchmarks.engine import worker
from rocm_boost.bench.models import llama

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
PROMPT, NEW_TOKENS = 1920, 128


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sequences", type=int, default=llama.FEW_SEQUENCES, help="max_num_seqs")
    sequences = parser.parse_args().sequences
    options = worker.engine_options(None, sequences, stand_ins.IN_USE, jit_warm_up=False)
    model = llama.CONFIG | {"torch_dtype": "float16", "quantization_config": AWQ}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model), encoding="utf-8")
        began = time.perf_counter()
        engine = LLM(folder, **options).llm_engine
    print(
        f"RESULT start: {time.perf_counter() - began:.1f} s, trials {worker.trial_seconds():.1f} s"
    )
    for context in (64, PROMPT):
        for _ in range(3):
            print(f"RESULT context {context}:", worker.request(engine, context, NEW_TOKENS))
    for verdict in worker.verdicts(engine):
        print(
            "RESULT", *(verdict[name] for name in ("site", "class", "choice", "seconds", "timings"))
        )
    print("RESULT calls:", worker.status(engine)["calls"])


if __name__ == "__main__":
    main()
