"""Runs `rocm-boost bench --models` on an NVIDIA GPU, with the code that a Radeon would get.

    python -m benchmarks.models gfx1151 [MODEL ...] [--json]

vLLM then runs its ROCm code through `engine/stand_ins.py`. On an AMD GPU, run the command itself.
"""

import argparse
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("card", help="the architecture that rocm-boost and vLLM see")
    options, words = parser.parse_known_args()
    path = (ROOT / "benchmarks" / "engine" / "site", ROOT, os.environ.get("PYTHONPATH"))
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
        "RIG_CARD": options.card,
        "ROCM_BOOST_ARCH": options.card,
    }
    command = [sys.executable, "-m", "rocm_boost", "bench", "--models", *words]
    os.execve(sys.executable, command, os.environ | variables)


if __name__ == "__main__":
    main()
