"""Does the trial choose well on a real GPU, and what does it cost?

    ROCM_BOOST_ARCH=gfx1100 python -m benchmarks.trial [--busy] [PATTERN]

One process after another meets each shape, starting from an empty store, and only the hook patches
it. With --busy, another process loads the GPU in bursts meanwhile. The first that runs no trial
must give the bits of the one before. Then a last process times every choice on a quiet GPU, in
turns with the stock call, the runner-up, and the "routed" call: the stock one after a stored "no".
On an AMD card, leave ROCM_BOOST_ARCH out.
"""

import argparse
import contextlib
import dataclasses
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
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rocm_boost import runtime
from rocm_boost.bench import workloads
from rocm_boost.hardware import devices
from rocm_boost.patches import PATCHES
from rocm_boost.settings import Settings
from rocm_boost.tuning import formats, store, timer, verdict
from rocm_boost.tuning.results import STOCK, Candidate, Result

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
ROUNDS, SAMPLE_SECONDS = 11, 0.015
MAX_RUNS = verdict.MAX_NOISY_RACES + 3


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


def forcing(candidate: Candidate) -> Settings:
    patch = next(patch for patch in PATCHES if patch.name == candidate.patch)
    values = [*candidate.parameters, *((limit.name, 0) for limit in patch.limits)]
    forced = {
        "ROCM_BOOST_ENABLE": patch.name,
        "ROCM_BOOST_SET": ",".join(f"{patch.name}.{name}={value}" for name, value in values),
    }
    return runtime.read_settings({**os.environ, **forced})


def with_every_verdict_a_no(folder: Path) -> Path:
    found, other = store.Store(folder).load().values(), folder / "no"
    store.Store(other).update(dataclasses.replace(result, choice=STOCK) for result in found)
    return other


def time_again(
    workload: str, shape: dict[str, Any], result: Result | None, noes: Path
) -> dict[str, Any]:
    """The chosen path's speed against each other one, as medians of paired rounds."""
    only_routing = {"ROCM_BOOST_DISABLE": "trial", "ROCM_BOOST_HOME": str(noes)}
    modes = {
        "stock": runtime.STOPPED,
        "routed": runtime.read_settings({**os.environ, **only_routing}),
        "chosen": runtime.read_settings({**os.environ, "ROCM_BOOST_DISABLE": "trial"}),
    }
    losers = (
        [t for t in result.timings if t.candidate not in (STOCK, result.choice)] if result else []
    )
    if timed := {timing.ms: timing.candidate for timing in losers if timing.ms}:
        modes["runner-up"] = forcing(timed[min(timed)])
    job = workloads.build(workload, "cuda", "bfloat16", **shape)

    def sample(mode: str, repeats: int) -> timer.Sample:
        with runtime.using(modes[mode]):
            for _ in range(1 + repeats // 4):
                job.run()
            return timer.sample(job.run, devices.get(0), repeats)

    repeats = math.ceil(SAMPLE_SECONDS / sample("stock", 4).seconds)
    samples: dict[str, list[timer.Sample]] = {mode: [] for mode in modes}
    order = random.Random(0)
    for _ in range(ROUNDS):
        for mode in order.sample(list(modes), len(modes)):
            samples[mode].append(sample(mode, repeats))
    times = {mode: [each.seconds for each in found] for mode, found in samples.items()}
    speeds = {
        m: statistics.median(map(operator.truediv, t, times["chosen"])) for m, t in times.items()
    }
    python_share = statistics.median(s.python_seconds / s.seconds for s in samples["routed"])
    return {
        **speeds,
        "best": min(speeds["stock"], speeds.get("runner-up", 1), 1),
        "ms": statistics.median(times["stock"]) * 1e3,
        # The GPU waits for Python, so the time is the launch's and any routing shows in it.
        "launch_bound": python_share > 0.9,
    }


def child(step: str, pattern: str, folder: Path) -> None:
    shapes = {title(*entry): entry for entry in SHAPES if re.search(pattern, title(*entry))}
    if step == "meet":
        rows = {name: meet(*entry, store.Store(folder)) for name, entry in shapes.items()}
    else:
        found = json.loads((folder / "found.json").read_text())
        noes = with_every_verdict_a_no(folder)
        rows = {
            name: time_again(*entry, latest(found[name]), noes) for name, entry in shapes.items()
        }
    (folder / "rows.json").write_text(json.dumps(rows))


def latest(text: str) -> Result | None:
    return next(reversed(formats.loads(text.encode())), None)


@contextlib.contextmanager
def bursts() -> Iterator[None]:
    command = [sys.executable, "-m", "benchmarks.bursts"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as load:
        load.stdout.readline()
        yield
        if load.poll() is not None:
            raise RuntimeError("the process that loads the GPU has ended early")


def measure(pattern: str, folder: Path, *, busy: bool) -> None:
    def run(step: str) -> dict[str, Any]:
        # So many shapes are more than one process's usual time for trials.
        ours = {"ROCM_BOOST_HOME": str(folder), "ROCM_BOOST_SET": "trial.total_seconds=3600"}
        command = [sys.executable, "-m", __spec__.name, pattern, "--child", step, str(folder)]
        subprocess.run(command, env=os.environ | ours, check=True)
        return json.loads((folder / "rows.json").read_text())

    runs, found = [], {}
    with bursts() if busy else contextlib.nullcontext():
        while len(runs) < MAX_RUNS:
            runs.append(run("meet"))
            new = {name: row["new"] for name, row in runs[-1].items() if latest(row["new"])}
            found = {name: row["new"] for name, row in runs[-1].items()} | found | new
            print(f"run {len(runs)}: {len(new)} of {len(found)} shapes had a trial", flush=True)
            if not new:
                break
    same = sum(row["bits"] == runs[-2][name]["bits"] for name, row in runs[-1].items())
    print(f"the last two runs gave the same bits for {same} of {len(found)} shapes")
    (folder / "found.json").write_text(json.dumps(found))
    report(run("again"), {name: latest(text) for name, text in found.items()})


def report(rows: dict[str, Any], found: dict[str, Result | None]) -> None:
    stored = [result for result in found.values() if result]
    print(*{result.key.stack.gpu for result in stored})
    print("trial s  stock ms  vs stock  vs routed  vs best  shape -> choice  (* launch-bound)")
    for name, row in rows.items():
        seconds, choice = (r.seconds, r.choice) if (r := found[name]) else (0, "no trial")
        figures = f"{row['ms']:9.3f} {row['stock']:8.2f}x {row['routed']:9.2f}x {row['best']:7.2f}x"
        print(f"{seconds:7.1f} {figures} {'*' if row['launch_bound'] else ' '}{name} -> {choice}")
    for kind, bound in (("GPU-bound", False), ("launch-bound", True)):
        if some := [row for row in rows.values() if row["launch_bound"] == bound]:
            worst = (f"{min(r[m] for r in some):.3f}x {m}" for m in ("stock", "routed", "best"))
            print(f"{len(some)} {kind} shapes: at worst {', '.join(worst)}")
    seconds = [result.seconds for result in stored]
    print(f"seconds a class: median {statistics.median(seconds):.2f}, most {max(seconds):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pattern", nargs="?", default="", help="only the shapes that match")
    parser.add_argument("--busy", action="store_true", help="load the GPU during the trials")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        child(options.child[0], options.pattern, Path(options.child[1]))
        return
    with tempfile.TemporaryDirectory() as folder:
        measure(options.pattern, Path(folder), busy=options.busy)


if __name__ == "__main__":
    main()
