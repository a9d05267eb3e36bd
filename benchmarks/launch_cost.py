"""The Python that one launch of our kernels takes, beside torch's own calls. It needs a GPU.

    python -m benchmarks.launch_cost

The calls are tiny, so the GPU keeps up and Python sets the pace.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable

import torch
from torch.nn import functional

from benchmarks.interleaved import hardware
from rocm_boost.hardware import devices
from rocm_boost.ops import attention, gemm
from rocm_boost.tuning import timer

ROUNDS, REPEATS = 41, 200


def first_of_its_size(call: Callable[[], object]) -> Callable[[], object]:
    def run() -> object:
        attention._launches.__init__()
        gemm._launches.__init__()
        return call()

    return run


def main() -> None:
    dense = torch.randn(3, 1, 2, 64, 64, device="cuda", dtype=torch.bfloat16).unbind()
    query, key, value, out = torch.randn(4, 64, 2, 64, device="cuda", dtype=torch.bfloat16)
    starts, lengths = torch.tensor([[0], [64]], device="cuda", dtype=torch.int32)
    x, weight = torch.randn(2, 64, 64, device="cuda", dtype=torch.bfloat16)
    ours = {
        "attention": lambda: attention.attention(*dense),
        "packed_attention": lambda: attention.packed_attention(
            query, key, value, starts, lengths, 64, out=out
        ),
        "linear": lambda: gemm.linear(x, weight),
    }
    calls = {
        **ours,
        **{f"{name}, first of its size": first_of_its_size(call) for name, call in ours.items()},
        "torch's SDPA": lambda: functional.scaled_dot_product_attention(*dense),
        "torch's linear": lambda: functional.linear(x, weight),
    }
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            call()
            samples[name].append(timer.sample(call, devices.get(0), REPEATS).python_seconds)
    print(hardware())
    for name, seconds in samples.items():
        print(f"{statistics.median(seconds) * 1e6:6.1f} µs  {name}")


if __name__ == "__main__":
    main()
