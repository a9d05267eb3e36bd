"""Real trials of 3-D convolutions on a stand-in card, whose times and memory the test sets."""

import contextlib
import math
import tempfile

import torch

from rocm_boost.calls.conv import spec
from rocm_boost.ops import conv
from rocm_boost.tuning import race, sizes, timer
from tests.rig.convolution import exact
from tests.rig.rocm_torch import rocm_torch

SAMPLE = 16 * 8 * 4
"""The output positions of a sample: 16 rows of 8 in 4 frames."""


class ScriptedConvolutions:
    """Each way takes `seconds[way](positions)`, for a call with so many output positions."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        self.seconds = dict.fromkeys(("stock", "kernel", "conv2d"), lambda n: n * 1e-5)
        self.search_seconds = 0.0
        """What the library takes at its first call of each shape."""
        self.most_positions = math.inf
        """The stock call runs out of memory beyond so many."""
        self.fault = lambda output: output
        self.ran = []
        self._shapes = set()
        self._monkeypatch = monkeypatch

    @contextlib.contextmanager
    def running(self, card="gfx1201"):
        patch = self._monkeypatch.setattr
        patch(timer, "clock", lambda: self.now)
        patch(race, "MIN_SECONDS", 0.0)  # Every call is real work for the CPU.
        patch(sizes, "MIN_FLOPS", 1e4)
        patch(spec, "_SAMPLE_FLOPS_PER_UNIT", SAMPLE * 2 * 27 * 4 * 64 // 20 + 1)
        patch(tempfile, "tempdir", tempfile.mkdtemp())  # Keeps the card's lock to this test.
        patch(conv, "convolve", self._kernel)
        with (
            torch.library._scoped_library("aten", "IMPL") as library,
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
            rocm_torch(card) as self.machine,
        ):
            library.impl("convolution", self._library, "CPU")
            self.machine.synchronize = lambda _: self._wait()
            self._queued = 0.0
            yield self

    def calls(self, way, positions=None):
        return sum(w == way and positions in (None, n) for w, n in self.ran)

    def elapsed(self, function):
        start = self.now
        function()
        self._wait()
        return self.now - start

    def _wait(self):
        self.now, self._queued = self.now + self._queued, 0.0

    def _library(self, x, weight, *others):
        output = torch._convolution(x, weight, *others, False, False, True, True)
        if weight.ndim == 4:
            return self._clocked("conv2d", output, share=1 / 3)
        if output[:, 0].numel() > self.most_positions:
            self.ran.append(("out of memory", output[:, 0].numel()))
            raise torch.OutOfMemoryError("HIP out of memory")
        if (x.shape, weight.shape) not in self._shapes:
            self._shapes.add((x.shape, weight.shape))
            self.now += self.search_seconds
        return self._clocked("stock", output)

    def _kernel(self, x, weight, bias, geometry, *_):
        """The interpreter is too slow to race."""
        output = exact(x, weight, bias, geometry).to(x.dtype).contiguous()
        return self.fault(self._clocked("kernel", output))

    def _clocked(self, way, output, share=1):
        positions = output[:, 0].numel()
        self.ran.append((way, positions))
        self._queued += self.seconds[way](positions) * share
        return output
