"""Does the trial choose well on a real GPU, and what does it cost?

    ROCM_BOOST_ARCH=gfx1100 python -m benchmarks.trial [PATTERN]

A first process meets each shape with an empty store, and only the hook patches it. A second must
run no trial and give the same bits. A third times every choice again, interleaved with the stock
call and with each candidate that was raced. On an AMD card, leave ROCM_BOOST_ARCH out.
"""

import hashlib
import json
import math
import operator
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rocm_boost import runtime
from rocm_boost.bench import workloads
from rocm_boost.patches import PATCHES
from rocm_boost.tuning import formats, results, store

QWEN3 = {"heads": 32, "kv_heads": 8, "head_dim": 128}
QWEN2 = {"heads": 28, "kv_heads": 4, "head_dim": 128}
RAGGED = [16 + 496 * (number * 37 % 64) // 63 for number in range(64)]
SHAPES: list[tuple[str, dict[str, Any]]] = [
    ("diffusers:attention", {"tokens": 9216, "heads": 32, "head_dim": 128}),
    ("diffusers:attention", {"tokens": 4096, "heads": 24, "head_dim": 128}),
    ("diffusers:attention", {"tokens": 18600, "heads": 40, "head_dim": 128}),
    ("diffusers:attention", {"tokens": 18600, "keys": 512, "heads": 40, "head_dim": 128}),
    ("diffusers:attention", {"tokens": 4096, "heads": 16, "head_dim": 72, "batch": 2}),
    ("diffusers:attention", {"tokens": 9216, "heads": 24, "head_dim": 64}),
    ("diffusers:attention", {"tokens": 17776, "heads": 30, "head_dim": 64}),
    ("transformers:attention", {"tokens": 8192, "causal": True, **QWEN3}),
    ("vllm:encoder_prefill", {"lengths": [8192], "heads": 16, "head_dim": 72}),
    ("vllm:encoder_prefill", {"lengths": [2048] * 8, "heads": 16, "head_dim": 64}),
    ("diffusers:processor", {"tokens": 4096, "heads": 10, "head_dim": 64, "batch": 2}),
    ("diffusers:processor", {"tokens": 1024, "heads": 20, "head_dim": 64, "batch": 2}),
    ("transformers:attention", {"tokens": 4096, "causal": True, **QWEN3}),
    ("transformers:attention", {"tokens": 1024, "causal": True, **QWEN3}),
    ("transformers:vision_attention", {"tokens": 3520}),
    ("vllm:vision_sdpa", {"tokens": 3520, "heads": 16, "head_dim": 80}),
    *(
        ("vllm:encoder_prefill", {"lengths": [3520], "heads": 16, "head_dim": head_dim})
        for head_dim in (64, 72, 80, 128)
    ),
    ("vllm:encoder_prefill", {"lengths": [1024], "heads": 16, "head_dim": 72}),
    ("vllm:encoder_prefill", {"lengths": RAGGED, "heads": 16, "head_dim": 64}),
    ("vllm:encoder_prefill", {"lengths": [3520], "heads": 16, "head_dim": 128, "causal": True}),
    ("sglang:vision_prefill", {"lengths": [3520], "heads": 16, "head_dim": 80}),
    ("sglang:vision_prefill", {"lengths": [1024] * 4, "heads": 16, "head_dim": 72}),
    ("vllm:text_prefill", {"lengths": [2048], "contexts": [1024], **QWEN3}),
    ("vllm:text_prefill", {"lengths": [512] * 4, "contexts": [256] * 4, **QWEN3}),
    *(("vllm:unified", {"lengths": [n], "contexts": [0], **QWEN3}) for n in (660, 2048, 4096)),
    ("vllm:unified", {"lengths": [900, 1, 300, 1], "contexts": [0, 700, 512, 90], **QWEN3}),
    ("vllm:unified", {"lengths": [2048], "contexts": [1024], **QWEN2}),
    *(
        ("vllm:w4a16", {"m": m, "n": n, "k": k, "group_size": 128})
        for m, n, k in (
            (660, 19456, 2560),
            (660, 2560, 9728),
            (256, 6144, 2560),
            (8192, 2560, 4096),
        )
    ),
    *(
        ("sglang:linear", {"m": m, "n": n, "k": k})
        for m, n, k in ((32400, 5120, 5120), (32400, 13824, 5120), (4096, 3072, 3072))
    ),
]
ROUNDS, SAMPLE_SECONDS = 15, 0.015


def title(workload: str, shape: dict[str, Any]) -> str:
    short = {k: f"{len(v)}x{max(v)}" if isinstance(v, list) else v for k, v in shape.items()}
    return " ".join([workload, *(f"{name}={value}" for name, value in short.items())])


def meet(workload: str, shape: dict[str, Any], kept: store.Store) -> dict[str, Any]:
    """Make one call as any program would, and say what it returned and what it stored."""
    import torch

    job, before = workloads.build(workload, "cuda", "bfloat16", **shape), kept.load()
    output = job.run().contiguous().view(torch.uint8).cpu().numpy()
    new = [result for key, result in kept.load().items() if before.get(key) != result]
    return {"bits": hashlib.sha256(output).hexdigest(), "new": formats.dumps(new)}


def time_again(workload: str, shape: dict[str, Any], result: results.Result) -> dict[str, Any]:
    """The chosen path's speed against stock and each candidate, as medians of paired rounds."""
    import torch

    busy: list[float] = []

    def sample(run: Callable[[], object], repeats: int) -> float:
        run()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        launched = time.perf_counter()
        torch.cuda.synchronize()
        end = time.perf_counter()
        busy.append((launched - start) / (end - start))
        return (end - start) / repeats

    modes = {"stock": runtime.STOPPED, "chosen": runtime.read_settings()}
    for timing in result.timings:
        if timing.outcome == results.TIMED and timing.candidate != results.STOCK:
            patch = next(patch for patch in PATCHES if patch.name == timing.candidate.patch)
            values = [*timing.candidate.parameters, *((limit.name, 0) for limit in patch.limits)]
            forced = {
                "ROCM_BOOST_ENABLE": patch.name,
                "ROCM_BOOST_SET": ",".join(f"{patch.name}.{k}={v}" for k, v in values),
            }
            modes[str(timing.candidate)] = runtime.read_settings({**os.environ, **forced})
    job = workloads.build(workload, "cuda", "bfloat16", **shape)
    repeats = math.ceil(SAMPLE_SECONDS / sample(job.run, 1))
    times: dict[str, list[float]] = {mode: [] for mode in modes}
    python_share, order = [], random.Random(0)
    for _ in range(ROUNDS):
        for mode in order.sample(list(modes), len(modes)):
            with runtime.using(modes[mode]):
                times[mode].append(sample(job.run, repeats))
            if mode == "stock":
                python_share.append(busy[-1])
    chosen = times.pop("chosen")
    speeds = {m: statistics.median(map(operator.truediv, t, chosen)) for m, t in times.items()}
    return {
        "stock": speeds["stock"],
        "best": min(speeds.values()),
        "ms": statistics.median(times["stock"]) * 1e3,
        # The GPU waits for Python, so the time is the launch's and any routing shows in it.
        "launch_bound": statistics.median(python_share) > 0.9,
    }


def child(step: str, pattern: str, folder: Path) -> None:
    kept = store.Store(folder)
    shapes = [entry for entry in SHAPES if re.search(pattern, title(*entry))]
    if step == "again":
        first = json.loads((folder / "first.json").read_text())
        found = {name: formats.loads(row["new"].encode()) for name, row in first.items()}
        rows = {title(*e): time_again(*e, found[title(*e)][0]) for e in shapes if found[title(*e)]}
    else:
        rows = {title(*entry): meet(*entry, kept) for entry in shapes}
    (folder / f"{step}.json").write_text(json.dumps(rows))


def main(pattern: str = "") -> None:
    with tempfile.TemporaryDirectory() as folder:
        # So many shapes are more than one process's usual time for trials.
        ours = {"ROCM_BOOST_HOME": folder, "ROCM_BOOST_SET": "trial.total_seconds=3600"}
        steps = ("first", "second", "again")
        for step in steps:
            command = [sys.executable, "-m", "benchmarks.trial", step, pattern, folder]
            subprocess.run(command, env=os.environ | ours, check=True)
        first, second, again = (json.loads(Path(folder, f"{s}.json").read_text()) for s in steps)
    stored = {name: formats.loads(first[name]["new"].encode())[0] for name in again}
    print(*{result.key.stack.gpu for result in stored.values()})
    print("trial s  stock ms  vs stock  vs best  shape -> choice  (* launch-bound)")
    for name, row in again.items():
        figures = f"{row['ms']:9.3f} {row['stock']:8.2f}x {row['best']:7.2f}x"
        mark = "*" if row["launch_bound"] else " "
        print(f"{stored[name].seconds:7.1f} {figures} {mark}{name} -> {stored[name].choice}")
    for kind, bound in (("GPU-bound", False), ("launch-bound", True)):
        if rows := [row for row in again.values() if row["launch_bound"] == bound]:
            stock, best = (min(row[against] for row in rows) for against in ("stock", "best"))
            print(f"{len(rows)} {kind} shapes: at worst {stock:.3f}x stock, {best:.3f}x the best")
    seconds = [result.seconds for result in stored.values()]
    print(f"{len(again)} of {len(first)} shapes had a trial")
    print(f"seconds a trial: median {statistics.median(seconds):.2f}, most {max(seconds):.2f}")
    same = sum(first[name]["bits"] == row["bits"] for name, row in second.items())
    trials = sum(len(formats.loads(row["new"].encode())) for row in second.values())
    print(f"second process: {trials} trials, the same bits for {same} of {len(second)} shapes")


if __name__ == "__main__":
    if len(sys.argv) == 4:
        child(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
    else:
        main(*sys.argv[1:])
