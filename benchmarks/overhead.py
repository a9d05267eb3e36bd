"""What rocm-boost costs where it does nothing: at start-up, at import, and on each call.

Run it in the test environment: `python -m benchmarks.overhead`. The calls go through the real
hosts, with only the final kernel replaced by a function that returns at once, since a real
kernel's jitter would drown a microsecond. `torch.sdpa` is off here: `torch_site.py` measures it.
"""

import argparse
import contextlib
import operator
import platform
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import venv
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

from tests import rig
from tests.rig import machine

ROOT = Path(__file__).resolve().parents[1]
ROUNDS, SAMPLES, CALLS = 40, 15, 20


def start_up() -> None:
    """Two empty environments, alike but for our .pth, take turns."""
    with tempfile.TemporaryDirectory() as folder:
        pythons = []
        for name in ("without", "with"):
            venv.create(Path(folder, name))
            packages = next(Path(folder, name).rglob("site-packages"))
            hook = (ROOT / "rocm_boost.pth").read_text() if name == "with" else ""
            (packages / "rocm_boost.pth").write_text(f"{ROOT}\n{hook}")
            pythons.append(Path(folder, name, "bin", "python"))
        count = ["-I", "-c", "import sys; print(len(sys.modules))"]
        modules = [int(subprocess.check_output([python, *count])) for python in pythons]
        extra = []
        for _ in range(300):
            seconds = []
            for python in pythons:
                start = time.perf_counter()
                subprocess.run([python, "-I", "-c", "pass"], check=True)
                seconds.append(time.perf_counter() - start)
            extra.append(seconds[1] - seconds[0])
    print(f"start-up: {modules[1] - modules[0]} modules, {statistics.median(extra) * 1e3:.2f} ms")


IMPORT_ROUNDS = 7
IMPORTS = {
    "torch": "import torch",
    # A known card brings in the sites in torch, which on ROCm wait for the GPU to start.
    "torch, with its sites": "import os, torch; os.environ['ROCM_BOOST_ARCH'] = 'gfx1151'",
    "Diffusers, three models": (
        "from diffusers import AutoencoderKL, FluxTransformer2DModel, UNet2DConditionModel"
    ),
    "Transformers, one model": "from transformers import Qwen3ForCausalLM",
    "vLLM, its GPU worker": "import vllm.v1.worker.gpu_worker",
}
IMPORT_THEN_PATCH = """
import gc, sys, time, rocm_boost
start = time.process_time()
{statement}
stock, modules = time.process_time() - start, len(sys.modules)

assert "rocm_boost.runtime" not in sys.modules, "this needs a torch that is not a ROCm build"
sys.modules["torch"].version.hip = "7.2.0"  # All that the hook asks of the build.
gc.disable()  # A collection takes longer than what is being measured, and comes at no fixed place.
start = time.process_time()
rocm_boost.activate()
ours, modules = time.process_time() - start, len(sys.modules) - modules
assert sys.modules["rocm_boost.state"].process.is_running
print(stock, ours, modules)
"""


def imports() -> None:
    """Our part is done after the import and timed alone: imports vary by more than it takes.

    The programs take turns, and each figure is the least CPU time, so that a busy machine matters
    little. The first round writes any missing .pyc files, which an installed package has.
    """
    samples: dict[str, list[list[float]]] = {title: [] for title in IMPORTS}
    for _ in range(1 + IMPORT_ROUNDS):
        for title, statement in IMPORTS.items():
            program = IMPORT_THEN_PATCH.format(statement=statement)
            last_line = rig.run(program).stdout.splitlines()[-1]
            samples[title].append([float(figure) for figure in last_line.split()])
    print(f"{'importing, as on ROCm':26}{'stock s':>9}{'ms more':>9}{'modules more':>14}")
    for title, (_, *rounds) in samples.items():
        stock, ours, modules = map(min, zip(*rounds, strict=True))
        print(f"{title:26}{stock:9.2f}{ours * 1e3:9.0f}{modules:14.0f}", flush=True)


@contextlib.contextmanager
def instant_kernels() -> Iterator[None]:
    """Enter it before any site is installed, or the stand-in would count as a program's SDPA."""
    import torch
    from triton.runtime import interpreter, jit

    from rocm_boost.ops import attention, gemm

    def first(*args: object, **kwargs: object) -> object:
        return args[0] if args else kwargs["query"]

    def nothing(*_: object, **__: object) -> None:
        return None

    with contextlib.ExitStack() as stack:
        for owner, name, stand_in in (
            (torch._C._nn, "scaled_dot_product_attention", first),
            (torch.nn.functional, "scaled_dot_product_attention", first),
            (torch.nn.functional, "linear", first),
            (attention, "attention", first),
            (attention, "packed_attention", nothing),
            (gemm, "linear", first),
            (interpreter.InterpretedFunction, "run", nothing),
            (jit.JITFunction, "run", nothing),
        ):
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        yield


def microseconds(run: Callable[[], object]) -> float:
    """The best of many short samples: whatever else the machine does can only add time."""
    return min(timeit.repeat(run, number=CALLS, repeat=SAMPLES)) / CALLS * 1e6


HEADS = {"heads": 4, "head_dim": 64}
PAGED = {"contexts": [8], "kv_heads": 2, **HEADS}
ROCM_DECODE = {"backend": "ROCM_ATTN", "lengths": [1], **PAGED, "contexts": [40]}
LATE = {"tokens": 96, "causal": True}
SITES = (
    ("Diffusers dispatch", "diffusers:attention", {"tokens": 80, **HEADS}, "attention-kernel"),
    ("Transformers SDPA", "transformers:attention", {"tokens": 80, **HEADS}, "attention-kernel"),
    # Its sizes suit the enabled patch, so only its details can decline it.
    ("Diffusers, declined late", "diffusers:attention", {**LATE, **HEADS}, None),
    ("vLLM encoder", "vllm:encoder_prefill", {"lengths": [80], **HEADS}, "attention-kernel"),
    ("vLLM text prefill", "vllm:text_prefill", {"lengths": [80], **PAGED}, None),
    ("vLLM unified, decode", "vllm:unified", {"lengths": [1], **PAGED}, None),
    ("vLLM unified, prefill", "vllm:unified", {"lengths": [80], **PAGED}, "unified-tile"),
    ("vLLM ROCM_ATTN, decode", "vllm_paged:attention", ROCM_DECODE, None),
    ("vLLM W4A16", "vllm:w4a16", {"m": 80, "n": 64, "k": 128, "group_size": 64}, "w4a16-tile"),
    ("SGLang vision", "sglang:vision_prefill", {"lengths": [80], **HEADS}, "prefill-tile"),
    ("SGLang linear", "sglang:linear", {"m": 8, "n": 64, "k": 64}, "gemm"),
)


def routing() -> None:
    from rocm_boost import runtime
    from rocm_boost.bench import workloads
    from rocm_boost.settings import Settings
    from rocm_boost.state import process
    from tests.rig.boost import no_limits

    def settings(**variables: str) -> Settings:
        variables = {"ARCH": "gfx942", "DISABLE": "trial,torch.sdpa", **variables}
        return runtime.read_settings({f"ROCM_BOOST_{k}": v for k, v in variables.items()})

    print(f"{'extra microseconds a call':26} {'declined':>8} {'taken':>8}")
    for title, workload, shape, patch in SITES:
        job = workloads.build(workload, "cuda" if machine.has_gpu() else "cpu", "float16", **shape)
        modes = {"stock": runtime.STOPPED, "declined": settings()}
        if shape.items() >= LATE.items():
            modes["declined"] = settings(ENABLE="chunking", SET=no_limits("chunking"))
        if patch:
            modes["taken"] = settings(ENABLE=patch, SET=no_limits(patch))
        times = {mode: [] for mode in modes}
        process.forget_outcomes()
        for _ in range(ROUNDS):
            for mode, chosen in modes.items():
                with runtime.using(chosen):
                    times[mode].append(microseconds(job.run))
        if patch and process.calls(patch) != ROUNDS * SAMPLES * CALLS:
            sys.exit(f"{patch} did not take exactly the calls meant for it")
        # Neighbouring rounds are compared, because a shared machine's speed drifts.
        stock = times.pop("stock")
        extra = (statistics.median(map(operator.sub, column, stock)) for column in times.values())
        print(f"{title:26}", *(f"{value:8.1f}" for value in extra), flush=True)


def calls() -> None:
    machine.enter()
    with instant_kernels():
        routing()


if __name__ == "__main__":
    parts = {"start-up": start_up, "imports": imports, "calls": calls}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    print(f"Python {platform.python_version()} on {platform.processor() or platform.machine()}")
    for name in [only] if only else parts:
        parts[name]()
