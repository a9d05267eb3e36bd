"""A GPU for `bench` and `tune` whose tensors stay on the CPU, and examples small enough for it."""

import contextlib
import dataclasses
from unittest import mock

import torch

from rocm_boost.bench import stopwatch, workbench
from rocm_boost.tuning import race, sizes
from tests.rig.boost import BY_NAME
from tests.rig.rocm_torch import rocm_torch


@contextlib.contextmanager
def stand_in_gpu(*cards, hip="7.1.0"):
    with rocm_torch(*cards, hip=hip) as machine:
        cuda = {
            "is_available": lambda: True,
            "set_device": lambda index: setattr(machine, "tensors_on", index),
            "empty_cache": lambda: None,
            "reset_peak_memory_stats": lambda _: None,
            "max_memory_allocated": lambda _: 3 * 2**20,
        }
        with (
            mock.patch.multiple(torch.cuda, **cuda),
            mock.patch.object(workbench, "torch_name", return_value="cpu"),
            mock.patch.object(stopwatch, "_PROBE_SIDE", 16),
            mock.patch.object(sizes, "MIN_FLOPS", 1e5),
            mock.patch.multiple(race, MIN_SECONDS=0, _MAX_SECONDS=0),
        ):
            yield machine


def with_examples(name, *examples):
    """The patch, with these examples or else with its own at their small sizes."""
    patch = BY_NAME[name]
    small = (
        dataclasses.replace(example, shape={**example.shape, **example.small}, dtype="float16")
        for example in patch.examples
    )
    return dataclasses.replace(patch, examples=examples or tuple(small))
