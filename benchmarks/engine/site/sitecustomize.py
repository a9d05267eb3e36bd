"""Brings the stand-ins into the vLLM workers of `rocm-boost bench --models`, and nowhere else."""

import functools
import sys
from typing import Any


def install() -> None:
    from benchmarks.engine import stand_ins, worker

    # isort: split
    from vllm import LLM

    stock = LLM.__init__

    @functools.wraps(stock)
    def start(llm: LLM, model: str, **options: Any) -> None:
        stock(llm, model, **worker.without_compiled_ops(options))

    if stand_ins.IN_USE:
        LLM.__init__ = start


if "rocm_boost.bench.models.vllm:requests" in sys.orig_argv:
    install()
