"""Runs `qwen_image.py` without and with the `chunking` patch, and compares the two."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

SCRIPT = Path(__file__).with_name("qwen_image.py")
OTHERS = "trial,attention-kernel,kv-layout,miopen"
"""These stay off, so that both runs show one patch alone."""
TOLERANCE = 0.02


class Plan(NamedTuple):
    introduction: str
    variables: dict[str, str]
    options: tuple[str, ...] = ()
    timed: bool = True


class Run(NamedTuple):
    patched: bool
    saved: dict[str, Any] | None
    """None if it ran out of memory."""


SIMULATION = Plan(
    "torch has no AMD GPU here, so this simulates a gfx1151 on the CPU, with 2 heads\n"
    "where the real model has 32. It checks the output and claims no speed.",
    {"ROCM_BOOST_ARCH": "gfx1151", "ROCM_BOOST_SET": "chunking.heads=2"},
    ("--device", "cpu", "--heads", "2", "--steps", "1"),
    timed=False,
)


def plan_for(status: dict[str, Any]) -> Plan:
    """For the machine that `rocm-boost status --json` describes."""
    cards = " and ".join(f"{gpu['name']} ({gpu['arch']})" for gpu in status["gpus"])
    if any(patch["name"] == "chunking" and patch["state"] == "on" for patch in status["patches"]):
        return Plan(f"On {cards}, chunking is on by default.", {})
    return Plan(
        f"No shipped rule turns chunking on for {cards}.\n"
        "This demo forces it on, and it may well be slower. Your own programs get it only\n"
        "where a trial or `rocm-boost tune` has measured a gain.",
        {"ROCM_BOOST_ENABLE": "chunking"},
    )


def run_script(title: str, plan: Plan, disabled: str, environ: dict[str, str], file: Path) -> Run:
    variables = {**plan.variables, "ROCM_BOOST_DISABLE": disabled, "ROCM_BOOST_LOG": "info"}
    print(f"\n{title}:", *(f"{name}={value}" for name, value in variables.items()), sep="\n  ")
    print("  python examples/qwen_image.py", file.name, *plan.options, flush=True)
    done = subprocess.run(
        [sys.executable, SCRIPT, file, *plan.options],
        env=environ | variables,
        stderr=subprocess.PIPE,
        errors="replace",
        check=False,
    )
    if done.returncode and "out of memory" not in done.stderr:
        sys.exit(f"{done.stderr}\nThe script failed. `rocm-boost status` may say why.")
    ours = [line for line in done.stderr.splitlines() if line.startswith("rocm-boost:")]
    for line in ours:
        print("  >", line)
    patched = any("chunking" in line and "took effect" in line for line in ours)
    return Run(patched, None if done.returncode else torch.load(file, weights_only=True))


def conclude(plan: Plan, stock: Run, boosted: Run) -> int:
    if boosted.saved is None:
        print("This GPU has too little free memory for the demo.")
        return 1
    if stock.patched or not boosted.patched:
        print("The patch did not run as it should. `rocm-boost status` may say why.")
        return 1
    print("The patch ran, in a script that never imports rocm_boost.")
    if stock.saved is None:
        print("Without it the script runs out of memory, so there is nothing to compare.")
        return 0
    before, after = stock.saved["output"].float(), boosted.saved["output"].float()
    agree = bool((after - before).norm() <= TOLERANCE * before.norm())
    print(
        f"The outputs {'agree' if agree else 'DIFFER'}: the largest difference is",
        f"{(after - before).abs().max():.2g}, on values up to {before.abs().max():.2g}.",
    )
    if agree and plan.timed:
        slow, fast = stock.saved["seconds"], boosted.saved["seconds"]
        print(f"A step takes {slow:.3f} s without it and {fast:.3f} s with it: {slow / fast:.2f}x.")
    return 0 if agree else 1


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        # Neither the user's settings nor their stored results may change what is shown.
        environ = {k: v for k, v in os.environ.items() if not k.startswith("ROCM_BOOST_")}
        environ["ROCM_BOOST_HOME"] = folder
        plan = SIMULATION
        if torch.version.hip and torch.cuda.is_available():
            command = [sys.executable, "-m", "rocm_boost", "status", "--json"]
            plan = plan_for(json.loads(subprocess.check_output(command, env=environ)))
        print(plan.introduction)
        stock = run_script("Without", plan, f"chunking,{OTHERS}", environ, Path(folder, "stock.pt"))
        boosted = run_script("With", plan, OTHERS, environ, Path(folder, "boosted.pt"))
    print()
    return conclude(plan, stock, boosted)


if __name__ == "__main__":
    sys.exit(main())
