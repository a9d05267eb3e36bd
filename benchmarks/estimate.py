"""Sets the saving that `status` would estimate against the one that a clock shows.

ROCM_BOOST_ARCH=gfx1151 python -m benchmarks.estimate
"""

import argparse
import dataclasses
import functools
import tempfile
from collections.abc import Callable

import torch

from benchmarks import interleaved
from rocm_boost import runtime
from rocm_boost.bench.models import flux, job, wan
from rocm_boost.hardware import devices
from rocm_boost.state import process

_RUNS_FOR_TRIALS = 3


def estimated_seconds() -> float:
    return sum(tally.saved_seconds for tally in process.tallies.values())


def compare(title: str, work: job.Job, home: str) -> None:
    chosen = dataclasses.replace(runtime.read_settings(), home=home)
    settled = dataclasses.replace(chosen, disabled=chosen.disabled | {"trial"})
    with runtime.using(chosen):
        for _ in range(_RUNS_FOR_TRIALS):
            work.output()
    with runtime.using(settled):
        before = estimated_seconds()
        work.output()
        estimate = (estimated_seconds() - before) * 1e3
    ways = {"stock": runtime.STOPPED, "boosted": settled}
    switches = {name: functools.partial(runtime.using, way) for name, way in ways.items()}
    stock, boosted = interleaved.measure(work.output, switches).values()
    saved = stock.timing.ms - boosted.timing.ms
    print(f"{title}: {stock.time} -> {boosted.time}; saved {saved:.1f}, estimated {estimate:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="tiny models, to try it on a CPU")
    small = parser.parse_args().small
    device = devices.get(0 if interleaved.DEVICE == "cuda" else devices.CPU)
    picture = {"blocks": (2, 4), "pixels": 1024}
    video = {"frames": 9, "height": 480, "width": 832}
    if small:
        picture = {"blocks": (1, 1), "pixels": 64, "heads": 2}
        video = {"frames": 1, "height": 16, "width": 16, "channels": 8}
    models: dict[str, Callable[[], list[job.Job]]] = {
        "FLUX bf16": lambda: flux.step(device, weights="bf16", **picture),
        "FLUX Q4_K": lambda: flux.step(device, weights="Q4_K", **picture),
        "Wan": lambda: wan.decode(device, **video),
    }
    print(interleaved.hardware())
    with tempfile.TemporaryDirectory() as home, torch.inference_mode():
        for title, build in models.items():
            compare(title, build()[0], home)


if __name__ == "__main__":
    main()
