"""One engine. It starts in steps and makes requests, each when the benchmark says so."""

import cProfile
import faulthandler
import json
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from rocm_boost.bench.models import llama
from rocm_boost.tuning import timer


def engine_options(
    backend: str | None, sequences: int, stand_ins: bool, *, jit_warm_up: bool = True
) -> dict[str, Any]:
    options = llama.engine_options(33000, 2 * 2**30, sequences)
    options["kernel_config"] = {"enable_jit_warmup": jit_warm_up}
    if backend:
        options["attention_backend"] = backend
    return without_compiled_ops(options) if stand_ins else options


def without_compiled_ops(options: dict[str, Any]) -> dict[str, Any]:
    """The stand-ins have none of the ops that vLLM would call for norms and activations."""
    passes = {"fuse_norm_quant": False, "fuse_act_quant": False}
    norms = {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]}
    changes = {
        "compilation_config": {"custom_ops": ["none"], "pass_config": passes},
        "kernel_config": {"ir_op_priority": norms},
    }
    return options | {name: options.get(name, {}) | more for name, more in changes.items()}


class StartUp:
    """Times each phase of the start, less the waits between them."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.began = timer.clock()

    def end_phase(self, name: str, **more: Any) -> None:
        self.connection.send({name: timer.clock() - self.began, **more})

    def wait_for_turn(self) -> None:
        self.connection.recv()
        self.began = timer.clock()


def start(connection: Connection, model: Path, **choices: Any) -> Any:
    start_up = StartUp(connection)
    from benchmarks.engine import stand_ins

    # isort: split
    from vllm import LLM
    from vllm.v1.worker import gpu_worker

    start_up.end_phase("import")
    start_up.wait_for_turn()
    compile_kernels = gpu_worker.kernel_warmup
    capture = {"capture": 0.0}

    def timed(capture_model: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            began = timer.clock()
            result = capture_model(*args, **kwargs)
            capture["capture"] += timer.clock() - began
            return result

        return run

    def compile_kernels_and_wait(worker: Any, *args: Any, **kwargs: Any) -> None:
        """No attention kernel has run yet, and so no trial of one."""
        compile_kernels(worker, *args, **kwargs)
        worker.model_runner.capture_model = timed(worker.model_runner.capture_model)
        start_up.end_phase("compile")
        start_up.wait_for_turn()

    gpu_worker.kernel_warmup = compile_kernels_and_wait
    model.mkdir(exist_ok=True)
    (model / "config.json").write_text(json.dumps(llama.CONFIG), encoding="utf-8")
    llm = LLM(str(model), **engine_options(stand_ins=stand_ins.IN_USE, **choices))
    start_up.end_phase("warm_up", **capture, trials=trial_seconds())
    return llm.llm_engine


def trial_seconds() -> float:
    from rocm_boost.state import process

    return process.trial_seconds


def request(engine: Any, context: int, new_tokens: int) -> dict[str, float]:
    """Times an answer's first token apart from the rest, as they leave the engine's core.

    `vllm serve` handles them in another process, so here that waits until the end.
    """
    import torch
    from vllm import SamplingParams

    prompt = llama.prompt(context)
    sampling = SamplingParams(
        max_tokens=new_tokens, temperature=0, ignore_eos=True, detokenize=False
    )
    outputs, arrivals, spent, began = [], [], trial_seconds(), timer.clock()
    engine.add_request(str(time.time_ns()), prompt, sampling)
    while not (outputs and outputs[-1].finished):
        for output in engine.engine_core.get_output().outputs:
            outputs.append(output)
            arrivals += [timer.clock()] * len(output.new_token_ids)
    engine.output_processor.process_outputs(outputs)
    if len(arrivals) != new_tokens:
        raise RuntimeError(f"expected {new_tokens} tokens, got {len(arrivals)}")
    first, last = arrivals[0], arrivals[-1]
    torch.accelerator.synchronize()  # The next engine's turn starts on an idle GPU.
    found = {"first_token_ms": (first - began) * 1e3, "trials": trial_seconds() - spent}
    return found | ({"tokens_per_s": (new_tokens - 1) / (last - first)} if new_tokens > 1 else {})


def profiled(engine: Any, context: int, new_tokens: int) -> Any:
    from torch import profiler

    with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as profile:
        request(engine, context, new_tokens)
    return profile


def kernels(engine: Any, context: int, new_tokens: int) -> list[tuple[str, int, float]]:
    """Those of one request, the costliest first: name, launches and milliseconds in all."""
    averages = profiled(engine, context, new_tokens).key_averages()
    costs = [(e.key, e.count, e.self_device_time_total / 1e3) for e in averages]
    return sorted(costs, key=lambda cost: -cost[2])


def gpu_ms_per_token(engine: Any, context: int, new_tokens: int) -> float:
    """The time in kernels. Where a token takes longer than this, Python sets the pace."""
    whole, prompt = (
        [e for e in profiled(engine, context, n).events() if e.device_type.name == "CUDA"]
        for n in (new_tokens, 1)
    )
    # By position, since a long prompt's time varies by more than these tokens take.
    decoding = sorted(whole, key=lambda event: event.time_range.start)[len(prompt) :]
    return sum(event.time_range.elapsed_us() for event in decoding) / 1e3 / (new_tokens - 1)


def python_calls_per_token(engine: Any, context: int, new_tokens: int) -> float:
    """Unlike a timing, this shows even a little added Python on a noisy CPU."""

    def calls(tokens: int) -> int:
        with cProfile.Profile() as profile:
            request(engine, context, tokens)
        return sum(entry.callcount for entry in profile.getstats())

    return (calls(new_tokens) - calls(1)) / (new_tokens - 1)


def verdicts(_engine: Any) -> list[dict[str, Any]]:
    from rocm_boost.tuning import store

    return [
        {
            "site": result.key.site,
            "class": result.key.label,
            "replayed": result.key.replayed,
            "choice": str(result.choice),
            "final": not result.is_open,
            "seconds": result.seconds,
            "example": result.example,
            "timings": {str(t.candidate): t.ms or t.outcome for t in result.timings},
        }
        for result in store.current().all().values()
    ]


def status(_engine: Any) -> dict[str, Any]:
    import torch

    import rocm_boost
    from rocm_boost.state import process

    report = rocm_boost.status()
    sites = [(patch["name"], site) for patch in report["patches"] for site in patch["sites"]]
    named = {f"{patch} at {site['name']}": site for patch, site in sites}
    return {
        "report": report,
        "gpu": torch.cuda.get_device_name(),
        "versions": report["versions"] | {h["name"]: h["version"] for h in report["hosts"]},
        "variables": report["variables"],
        "calls": {name: site["calls"] for name, site in named.items() if site["calls"]},
        "failed": {name: s["reason"] for name, s in named.items() if s["state"] == "failed"},
        "declined": {
            f"{patch} at {site}": "; ".join(tally.declines.values())
            for (patch, site), tally in process.tallies.items()
            if tally.declines and not tally.calls
        },
    }


def main() -> None:
    faulthandler.enable()
    connection = Connection(int(sys.argv[1]))
    engine = start(connection, **connection.recv())
    offered = (request, kernels, gpu_ms_per_token, python_calls_per_token, verdicts, status)
    commands = {each.__name__: each for each in offered}
    while True:
        name, *arguments = connection.recv()
        connection.send(commands[name](engine, *arguments))


if __name__ == "__main__":
    main()
