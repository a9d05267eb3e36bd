"""Stand-ins for torch's device queries, so that our real detection runs without an AMD GPU."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch

_key_for_device = torch._C._dispatch_key_for_device


def _gpus_key_is_the_cpus(kind):
    return _key_for_device("cpu" if kind == "cuda" else kind)


class Machine:
    """Each card is a `gcnArchName`, or the exception that asking about it raises."""

    def __init__(self, cards, started):
        self.cards = list(cards)
        self.started = started
        self.tensors_on = 0  # The device that every tensor claims; its data stays on the CPU.
        self.capturing = False
        self.free_bytes = 16 * 2**30
        self.asked_about = []
        self.synchronized = []
        self._queued = []

    def start(self):
        """What the program's first use of the GPU does."""
        self.started = True
        while self._queued:
            self._queued.pop(0)()

    def lazy_call(self, callback, **_):
        self._queued.append(callback)
        if self.started:
            self.start()

    def properties(self, index=0):
        self.start()
        self.asked_about.append(index)
        card = self.cards[index if isinstance(index, int) else 0]
        if isinstance(card, Exception):
            raise card
        return SimpleNamespace(
            name=f"Stand-in {card.partition(':')[0]}",
            gcnArchName=card,
            major=11,  # Dynamo asks for these two on a machine that has a GPU.
            minor=0,
            multi_processor_count=20,
            total_memory=32 * 2**30,
        )

    def stream(self, index=None):
        return SimpleNamespace(synchronize=lambda: self.synchronize(index))

    def synchronize(self, index):
        assert not self.capturing, "a capture would be ruined"
        self.synchronized.append(index)


@contextlib.contextmanager
def rocm_torch(*cards, started=True, hip="7.1.0", **version):
    """Import the hosts first where they should not see this too. Enter it before `boosted`.

    version: more of `torch.version`, such as `__version__` and `rocm`.
    """
    machine = Machine(cards, started)
    cuda = {
        "_lazy_call": machine.lazy_call,
        "is_initialized": lambda: machine.started,
        "device_count": lambda: len(machine.cards),
        "get_device_properties": machine.properties,
        "is_current_stream_capturing": lambda: machine.capturing,
        "current_stream": machine.stream,
        "current_device": lambda: machine.tensors_on,
        "mem_get_info": lambda _=None: (machine.free_bytes, 32 * 2**30),
        "memory_allocated": lambda _=None: 0,
        "memory_reserved": lambda _=None: 0,
        "get_per_process_memory_fraction": lambda _=None: 1.0,
    }
    with (
        mock.patch.multiple(torch.cuda, create=True, **cuda),
        mock.patch.multiple(torch.version, create=True, hip=hip, **version),
        mock.patch.object(torch._C, "_dispatch_key_for_device", _gpus_key_is_the_cpus),
        mock.patch.multiple(torch.Tensor, get_device=lambda _: machine.tensors_on),
    ):
        yield machine
