"""Real trials through Diffusers on a stand-in card, with times and faults that the test sets."""

import contextlib
import os
import tempfile
from pathlib import Path

import torch
from diffusers.models import attention_dispatch

from rocm_boost.calls.sdpa.call import SdpaCall
from rocm_boost.ops import attention, chunked
from rocm_boost.tuning import pending, race, sizes, store, timer
from tests.rig.rocm_torch import rocm_torch

REAL_KERNEL = attention.attention


def exact(query, key, value):
    scores = query.double() @ key.double().mT / query.size(-1) ** 0.5
    return scores.softmax(-1) @ value.double()


def quick_kernel(query, key, value, **_):
    """The interpreter is too slow to race often. Its bits differ from stock's, as ours do."""
    return exact(query, key, value).to(query.dtype)


def _tensors(arguments):
    return [each for each in arguments if isinstance(each, torch.Tensor)]


class ScriptedGraph:
    """Stands in for `torch.cuda.CUDAGraph`. A replay takes the GPU's time, and no Python's."""

    scripted = None
    seconds = 0.0

    def capture_begin(self, **_):
        self.scripted.graphs.append(self)
        self.scripted.machine.capturing = True

    def capture_end(self):
        self.scripted.machine.capturing = False

    def replay(self):
        self.scripted.enqueue(self.seconds)

    def pool(self):
        return None


class ScriptedTrial:
    """A way of making a call takes `python[way]` to launch, and then `seconds[way]` on the GPU.

    Its output passes `faults[way]`. `pace` may scale the seconds by the way, queries and keys.
    """

    def __init__(self, monkeypatch):
        self.now = 0.0
        self.seconds = {"stock": 1e-2, "kernel": 1e-2, "chunking": 1e-2, "kv-layout": 1e-2}
        self.python = {}
        self.pace = lambda way, queries, keys: 1
        self.graphs = []
        self._idle_at = 0.0
        self.faults = {}
        self.ran = []
        self.kernel = quick_kernel
        self._monkeypatch = monkeypatch

    @contextlib.contextmanager
    def running(self, *cards):
        patch = self._monkeypatch.setattr
        patch(timer, "clock", lambda: self.now)
        patch(race, "MIN_SECONDS", 0.0)  # Every call is real work for the CPU.
        patch(sizes, "MIN_FLOPS", 1e6)
        patch(tempfile, "tempdir", tempfile.mkdtemp())  # Keeps the card's lock to this test.
        patch(attention, "attention", self._clocked("kernel", self._kernel))
        patch(chunked, "chunked_attention", self._clocked("chunking", chunked.chunked_attention))
        patch(SdpaCall, "unfused", self._clocked("unfused", SdpaCall.unfused))
        sdpa = SdpaCall.sdpa
        stock, copied = self._clocked("stock", sdpa), self._clocked("kv-layout", sdpa)
        patch(SdpaCall, "sdpa", lambda c, q, *kv: (stock if q is c.query else copied)(c, q, *kv))
        patch(torch.cuda, "CUDAGraph", type("CUDAGraph", (ScriptedGraph,), {"scripted": self}))
        patch(torch.cuda, "default_stream", lambda _: None)
        patch(torch.cuda, "stream", lambda _: contextlib.nullcontext())
        with rocm_torch(*cards or ["gfx1100"]) as self.machine:
            synchronize = self.machine.synchronize
            self.machine.synchronize = lambda index: (synchronize(index), self._wait())
            yield self

    def _wait(self):
        self.now = max(self.now, self._idle_at)

    def enqueue(self, seconds):
        if self.machine.capturing and self.graphs:
            self.graphs[-1].seconds += seconds
        else:
            self._idle_at = max(self.now, self._idle_at) + seconds

    @staticmethod
    def remembering(kernel):
        """For a kernel that is scripted as so quick that a race repeats it thousands of times."""
        last = [None, None]

        def run(query, *args, **kwargs):
            if last[0] is not query:
                last[:] = query, kernel(query, *args, **kwargs)
            return last[1]

        return run

    def rest(self):
        """Let enough time pass for a class's next trial."""
        self._wait()
        self.now += pending.REST_SECONDS + 1

    def _kernel(self, *args, **kwargs):
        return self.kernel(*args, **kwargs)

    def _clocked(self, way, function):
        def run(*args, **kwargs):
            self.ran.append(way)
            seconds = self.seconds.get(way, 1e-2)
            query, key = args[0].inputs()[:2] if way == "unfused" else _tensors(args)[:2]
            self.now += self.python.get(way, 0)
            pace = self.pace(way, query.size(-2), key.size(-2))
            self.enqueue(pace * (seconds() if callable(seconds) else seconds))
            return self.faults.get(way, lambda output: output)(function(*args, **kwargs))

        return run

    @staticmethod
    def inputs(tokens=600, head_dim=32, heads=2, seed=0):
        generator = torch.Generator().manual_seed(seed)
        return list(torch.randn(3, 1, tokens, heads, head_dim, generator=generator).bfloat16())

    def call(self, inputs=None, **shape):
        """One call through the host. Afterwards `ran` lists the ways that we ran for it."""
        self.ran = []
        return attention_dispatch.dispatch_attention_fn(*(inputs or self.inputs(**shape)))

    def assert_right(self, output, inputs=None):
        expected = exact(*(t.transpose(1, 2) for t in inputs or self.inputs())).transpose(1, 2)
        torch.testing.assert_close(output.double(), expected, atol=1e-2, rtol=1e-2)

    @staticmethod
    def stored():
        return list(store.Store(Path(os.environ["ROCM_BOOST_HOME"])).load().values())

    def choice(self):
        (result,) = self.stored()
        return result.choice and result.choice.patch

    def outcomes(self):
        (result,) = self.stored()
        return {timing.candidate.patch: timing.outcome for timing in result.timings[::-1]}
