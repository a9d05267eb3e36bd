"""Can a graph that vLLM compiled for one layout of AWQ weights ever meet the other?

    python -m benchmarks.awq.cache [--output FOLDER]

A two-layer AWQ model with random weights starts in vLLM's real engine, in two waves. Each start of
the second wave finds a copy of the compile cache that one of the first left. It must compile under
a new key if its layout differs, and give the log-probabilities of stock vLLM. Two controls leave
our factor out, and must collide. On an NVIDIA GPU, vLLM's code for gfx1151 runs through stand-ins.
It needs about 20 GiB, and exits with 1 if a check fails.
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from rocm_boost import installed
from rocm_boost.patches import PATCHES

HIDDEN, INNER, HEADS, VOCABULARY, GROUP_SIZE = 256, 512, 4, 1024, 128
TOLERANCE = 0.02
"""Between log-probabilities. One layer with the wrong weights moves them by far more."""
PATIENCE = 240


class Start(NamedTuple):
    name: str
    layouts: str
    """The runs of layers that it must have: `s` for stock and `c` for converted."""
    changes: tuple[str, ...] = ()
    after: str | None = None
    same_key: bool = False
    enable: str = ""
    disable: str = ""
    cache: str = "aot"


STOCK, CONVERTED, FIRST_STOCK, SECOND_STOCK = "s", "c", "sc", "cs"
MIXED = {"enable": "awq", "cache": "piecewise"}
STARTS = (
    Start("stock", STOCK, ("uninstalled",)),
    Start("converted", CONVERTED, ("wins",)),
    # The piecewise key has the traced files too, so only mixtures depend on our factor there.
    Start("mixed", FIRST_STOCK, ("first-stock",), **MIXED),
    Start("mixed-no-factor", FIRST_STOCK, ("first-stock", "no-factor"), **MIXED),
    Start("installed", CONVERTED, after="stock", enable="awq,dequant-gemm"),
    Start("uninstalled", STOCK, ("uninstalled",), "converted"),
    Start("killed", STOCK, after="converted", disable="awq"),
    Start("other-verdict", STOCK, ("loses",), "converted"),
    Start("restarted", CONVERTED, ("wins",), "converted", same_key=True),
    Start("other-mixture", SECOND_STOCK, ("second-stock",), "mixed", **MIXED),
    Start("control-aot", CONVERTED, ("no-factor",), "stock", same_key=True, enable="awq"),
    Start(
        "control-piecewise",
        SECOND_STOCK,
        ("second-stock", "no-factor"),
        "mixed-no-factor",
        same_key=True,
        **MIXED,
    ),
)


def write_model(folder: Path) -> None:
    """Qwen3, because vLLM runs Llama through Transformers, and then compiles nothing ahead."""
    import torch
    from safetensors.torch import save_file

    from rocm_boost.bench.workloads.inputs import Inputs
    from rocm_boost.bench.workloads.vllm_awq import checkpoint

    inputs = Inputs("cpu", torch.float16)
    shapes = {f"self_attn.{each}_proj": (HIDDEN, HIDDEN) for each in "qkvo"}
    shapes |= {"mlp.gate_proj": (INNER, HIDDEN), "mlp.up_proj": (INNER, HIDDEN)}
    shapes |= {"mlp.down_proj": (HIDDEN, INNER)}
    tensors = {
        "model.embed_tokens.weight": inputs.normal(VOCABULARY, HIDDEN),
        "model.norm.weight": torch.ones(HIDDEN).half(),
        "lm_head.weight": inputs.normal(VOCABULARY, HIDDEN, std=HIDDEN**-0.5),
    }
    for block in ("model.layers.0", "model.layers.1"):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{block}.{norm}.weight"] = torch.ones(HIDDEN).half()
        for norm in ("q_norm", "k_norm"):
            tensors[f"{block}.self_attn.{norm}.weight"] = torch.ones(HIDDEN // HEADS).half()
        for layer, shape in shapes.items():
            packed, _ = checkpoint(inputs, *shape, GROUP_SIZE)
            tensors |= {f"{block}.{layer}.{name}": values for name, values in packed.items()}
    awq = {"quant_method": "awq", "bits": 4, "group_size": GROUP_SIZE, "zero_point": True}
    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "torch_dtype": "float16",
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_hidden_layers": 2,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS,
        "head_dim": HIDDEN // HEADS,
        "vocab_size": VOCABULARY,
        "quantization_config": awq | {"version": "gemm"},
    }
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")


def launch(start: Start, scratch: Path, output: Path) -> subprocess.Popen[bytes]:
    folder, build = scratch / start.name, installed.torch_build()
    folder.mkdir()
    wanted = ("awq", *start.enable.split(","))
    others = [patch.name for patch in PATCHES if patch.name not in wanted]
    variables = {
        "TMPDIR": folder,  # The trials' lock lies there.
        "ROCM_BOOST_HOME": folder / "store",
        "ROCM_BOOST_LOG": "info",
        "ROCM_BOOST_ENABLE": start.enable,
        "ROCM_BOOST_DISABLE": ",".join([*others, start.disable]),
        "VLLM_CACHE_ROOT": folder / "vllm",
        "VLLM_USE_AOT_COMPILE": int(start.cache == "aot"),
        "TORCHINDUCTOR_COMPILE_THREADS": 1,
        "OMP_NUM_THREADS": 1,
    }
    if not (build and build.hip):
        variables |= {"RIG_CARD": "gfx1151", "ROCM_BOOST_ARCH": "gfx1151"}
    arguments = [scratch / "model", folder / "result.json", *start.changes]
    with (output / f"{start.name}.log").open("wb") as log:
        return subprocess.Popen(
            [sys.executable, "-u", "-m", "benchmarks.awq.cache_start", *map(str, arguments)],
            env=os.environ | {name: str(value) for name, value in variables.items()},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # So that its compilers can be ended with it.
        )


def keys(folder: Path) -> dict[str, set[str]]:
    root = folder / "vllm" / "torch_compile_cache"
    return {
        "aot": {path.name for path in root.glob("torch_aot_compile/*")},
        "piecewise": {path.name for path in root.glob("*")} - {"torch_aot_compile"},
    }


def run_wave(starts: list[Start], processes: dict[str, Any], scratch: Path) -> dict[str, Any]:
    before, deadline = {}, time.monotonic() + PATIENCE
    for start in starts:
        for part in ("vllm", "store") if start.same_key else ("vllm",):
            if start.after and (scratch / start.after / part).exists():
                source, copy = scratch / start.after / part, scratch / start.name / part
                shutil.copytree(source, copy, dirs_exist_ok=True)
        before[start.name] = keys(scratch / start.name)
        processes[start.name].stdin.close()  # That lets it go on.
    found = {}
    for start in starts:
        with contextlib.suppress(subprocess.TimeoutExpired):
            processes[start.name].wait(max(0, deadline - time.monotonic()))
        file, now = scratch / start.name / "result.json", keys(scratch / start.name)
        result = json.loads(file.read_bytes()) if file.exists() else {"error": "it died or hung"}
        found[start.name] = result | {
            "old_keys": {cache: sorted(before[start.name][cache]) for cache in now},
            "new_keys": {cache: sorted(now[cache] - before[start.name][cache]) for cache in now},
        }
    return found


def difference(ours: list[Any], stock: list[Any]) -> float:
    """Between greedy log-probabilities, up to and including the first token that differs."""
    largest = 0.0
    for answer, expected in zip(ours, stock, strict=True):
        for (token, value), (other, other_value) in zip(answer, expected, strict=True):
            gap = abs(value - other_value)
            largest = math.inf if math.isnan(gap) else max(largest, gap)
            if token != other:
                break
    return largest


def faults(start: Start, result: dict[str, Any]) -> list[str]:
    new, is_right = result["new_keys"], result.get("difference", 1) <= TOLERANCE
    runs = "".join(layout for layout, _ in itertools.groupby(result.get("layouts", "")))
    is_control = start.after and "no-factor" in start.changes
    checks = {
        "it found no cache": start.after and not result["old_keys"][start.cache],
        "its key is new": start.same_key and new[start.cache],
        "it loaded no graph": start.same_key and not result.get("loaded"),
        "it took an old key": not start.same_key and not (new[start.cache] and new["piecewise"]),
        "the collision did no harm": is_control and is_right,
        "its output is wrong": not is_control and not is_right,
        f"its layouts are {runs}": not is_control and runs != start.layouts,
    }
    return [fault for fault, is_there in checks.items() if is_there]


def report(start: Start, results: dict[str, Any]) -> bool:
    result = results[start.name]
    if "tokens" in result and "tokens" in results["stock"]:
        result["difference"] = difference(result["tokens"], results["stock"]["tokens"])
    result["faults"] = faults(start, result)
    key = "new key" if result["new_keys"][start.cache] else "old key"
    outcome = result.get("error") or f"{result['layouts']}, off by {result.get('difference')}"
    print(
        f"{start.name} after {start.after or 'nothing'} ({start.cache}): {key},",
        f"{result.get('loaded')} graphs loaded, {outcome}:",
        "; ".join(result["faults"]).upper() or "ok",
        flush=True,
    )
    return not result["faults"]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--output", type=Path, default=Path("build", "awq"), metavar="FOLDER")
    output = parser.parse_args().output
    output.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    results, passed = {}, []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        processes = {start.name: launch(start, scratch, output) for start in STARTS}
        try:
            write_model(scratch / "model")
            for is_second in (False, True):
                wave = [start for start in STARTS if bool(start.after) == is_second]
                results |= run_wave(wave, processes, scratch)
                passed += [report(start, results) for start in wave]
                (output / "cache.json").write_text(json.dumps(results), encoding="utf-8")
                if any("error" in result for result in results.values()):
                    break
        finally:
            for process in processes.values():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
