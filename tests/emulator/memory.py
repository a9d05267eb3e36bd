"""The three kinds of memory. Each takes one address for each lane, and checks every byte."""

import numpy as np

from tests.emulator.fault import Fault


class GlobalMemory:
    """Only the given regions exist. Each is an address and the array of the bytes there."""

    def __init__(self, regions):
        self._regions = regions

    def load(self, _wave, addresses, size):
        data, index = self._locate(addresses, size)
        return data[index]

    def store(self, _wave, addresses, values):
        data, index = self._locate(addresses, values.shape[1])
        data[index] = values

    def _locate(self, addresses, size):
        # All lanes must be in one tensor, or an overrun could pass by landing in its neighbour.
        low, high = int(addresses.min()), int(addresses.max()) + size
        for base, data in self._regions:
            if base <= low and high <= base + len(data):
                return data, (addresses - base)[:, None] + np.arange(size)
        raise Fault(f"an access outside every tensor, from {low:#x} to {high:#x}")


class Scratch:
    """A wave's own memory, for spilled registers. It starts with nothing that may be read."""

    name = "scratch"

    def __init__(self, size):
        self.size = size
        self._data, self._written = np.zeros(size, np.uint8), np.zeros(size, bool)

    def load(self, wave, addresses, size):
        index = self._locate(wave, addresses, size)
        if not self._written[index].all():
            raise Fault(f"{self.name} read before it was written")
        return self._data[index]

    def store(self, wave, addresses, values):
        index = self._locate(wave, addresses, values.shape[1], values)
        self._data[index], self._written[index] = values, True

    def _locate(self, _wave, addresses, size, stored=None):
        if addresses.min() < 0 or addresses.max() + size > self.size:
            raise Fault(f"an access outside {self.name}")
        return addresses[:, None] + np.arange(size)


class LDS(Scratch):
    """A workgroup's shared memory. It remembers which waves touched each byte since the barrier.

    So a race is found whichever wave runs first, and even if the result comes out right.
    """

    name = "shared memory"

    def __init__(self, size):
        super().__init__(size)
        self._readers, self._writers = np.zeros(size, np.uint32), np.zeros(size, np.uint32)

    def barrier(self):
        self._readers[:] = self._writers[:] = 0

    def _locate(self, wave, addresses, size, stored=None):
        index = super()._locate(wave, addresses, size)
        if (addresses % (size if size <= 8 else 16)).any():
            raise Fault("an unaligned access to shared memory")
        if wave.signalled:  # It would be ordered neither before the barrier nor after it.
            raise Fault("shared memory used between a barrier's signal and its wait")
        this_wave = np.uint32(1 << wave.index)
        rivals = self._writers[index]
        if stored is not None:  # Waves that hold copies of a tile all store it, in any order.
            rivals = rivals * (self._data[index] != stored) | self._readers[index]
        if (rivals & ~this_wave).any():
            raise Fault("a race between waves in shared memory")
        (self._readers if stored is None else self._writers)[index] |= this_wave
        return index
