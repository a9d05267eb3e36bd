"""Loads the GPU 40% of the time, in bursts of 10 to 500 ms, until its input ends."""

from __future__ import annotations

import math
import random
import sys
import threading
import time

import torch

BUSY_SHARE = 0.4


def load() -> None:
    square, lengths = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16), random.Random(0)
    print("ready", flush=True)
    while True:
        seconds = math.exp(lengths.uniform(math.log(0.01), math.log(0.5)))
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            for _ in range(8):
                square @ square
            torch.cuda.synchronize()
        time.sleep(seconds * (1 / BUSY_SHARE - 1) * lengths.uniform(0.25, 1.75))


if __name__ == "__main__":
    threading.Thread(target=load, daemon=True).start()
    sys.stdin.read()
