"""The one way in which a call on the GPU is timed, for trials and for `bench`."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from rocm_boost.hardware import devices
from rocm_boost.hardware.devices import Device

clock: Callable[[], float] = time.perf_counter

_GRAPH_SECONDS = 0.001
_MAX_CALLS_IN_A_GRAPH = 16


class Sample(NamedTuple):
    """The mean of some calls in a row."""

    seconds: float
    """From an idle GPU until it is idle again."""
    python_seconds: float = 0.0
    """Until the call has returned. A program whose GPU waits for its Python feels only this."""


Sampler = Callable[[int], Sample]
"""Times one way of making a call, repeated about so many times."""


def wait_for(device: Device) -> None:
    if device.is_gpu:
        devices.synchronize(device.index)


def sample(call: Callable[[], object], device: Device, repeats: int) -> Sample:
    wait_for(device)
    start = clock()
    for _ in range(repeats):
        call()
    returned = clock()
    wait_for(device)
    return Sample((clock() - start) / repeats, (returned - start) / repeats)


class Replays:
    """Times calls as a graph replays them, with no Python. Its graphs share their memory."""

    def __init__(self, device: Device, seconds: float) -> None:
        """`seconds` is roughly what a call takes."""
        self._device, self._pool = device, None
        # Several short calls to a graph, or starting the graph would be most of the time.
        self._calls = max(1, min(_MAX_CALLS_IN_A_GRAPH, int(_GRAPH_SECONDS / max(seconds, 1e-6))))

    def sampler(self, call: Callable[[], object]) -> Sampler:
        graph = self._capture(call)
        graph.replay()  # The first replay uploads the graph.

        def replay(repeats: int) -> Sample:
            replays = max(1, repeats // self._calls)
            return Sample(sample(graph.replay, self._device, replays).seconds / self._calls)

        return replay

    def _capture(self, call: Callable[[], object]) -> Any:
        """Not by `torch.cuda.graph`, which waits for every stream and empties the allocator."""
        cuda, index = sys.modules["torch"].cuda, self._device.index
        stream = cuda.current_stream(index)
        if stream == cuda.default_stream(index):  # That one cannot be captured.
            stream = devices.side_stream(index)
        wait_for(self._device)
        with cuda.stream(stream):
            call()  # A library sets up its workspace at the first call on a stream.
            wait_for(self._device)
            graph = cuda.CUDAGraph()
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                for _ in range(self._calls):
                    call()
            finally:
                graph.capture_end()
        self._pool = graph.pool()
        return graph
