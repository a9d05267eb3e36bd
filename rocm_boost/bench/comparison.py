"""Compares one example's stock run with its boosted one. Every patch is off on entry."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from rocm_boost import log, runtime
from rocm_boost.bench import rows, sdpa_backends, stopwatch, workbench
from rocm_boost.bench.isolation import Evidence
from rocm_boost.bench.rows import Row
from rocm_boost.bench.workloads import HostMissing
from rocm_boost.dispatch.patch import Example, Patch
from rocm_boost.hardware import devices
from rocm_boost.hardware.devices import Device
from rocm_boost.ops import compare
from rocm_boost.settings import Settings

T = TypeVar("T")

REFERENCE_SECONDS = 3.0
"""A reference that would take longer is computed only to settle a disagreement."""
_PLAUSIBLE = 0.05
"""An error beyond this fraction of the largest right value is not rounding."""


class Comparison:
    def __init__(self, patch: Patch, example: Example, chosen: Settings, device: Device) -> None:
        self._example, self._chosen, self._device = example, chosen, device
        self.evidence = Evidence(patch, chosen)
        self.row = Row(patch.name, example.title, example.dtype, dict(example.shape))

    def run(self) -> Row:
        row, blame = self.row, rows.SKIPPED
        try:
            self._job = workbench.build(self._example, self._device)
            stock = _if_it_fits(self._output)
            blame = rows.FAILED  # The stock call works, so from here on an error is ours.
            self._compare(stock)
        except HostMissing as missing:
            row.reason = str(missing).splitlines()[0]
        except Exception as error:
            row.ratio = None
            if devices.is_out_of_memory(error):
                row.outcome, row.reason = rows.SKIPPED, "out of memory"
            else:
                cause = log.summary(error)
                row.outcome = blame
                row.reason = cause if blame == rows.FAILED else f"the stock call fails: {cause}"
        return row

    def _compare(self, stock: Tensor | None) -> None:
        row = self.row
        with self.evidence.collecting():
            boosted = self._output()
            if self._device.is_gpu:
                row.boosted.peak_mib = stopwatch.peak_mib(self._job.run, self._device)
        objection = self.evidence.objection()
        if not objection and self._device.is_gpu:
            self._time(boosted, with_stock=stock is not None)
            objection = self.evidence.objection()
        if objection:
            row.outcome, row.reason = objection
            row.stock, row.boosted, row.sdpa_ms = rows.Side(), rows.Side(), {}
            return
        row.outcome, row.reason = self._judge(stock, boosted)
        if row.outcome == rows.OK and row.stock.ms and row.boosted.ms:
            row.ratio = row.stock.ms / row.boosted.ms

    def _output(self) -> Tensor:
        returned = self._job.run()
        kept = returned.clone()
        # The buffer may be used again, and a kernel that writes nothing must not inherit this.
        returned.fill_(torch.nan)
        if self._device.is_gpu:
            devices.synchronize(self._device.index)  # A fault must surface in its own run.
        return kept

    def _time(self, expected: Tensor, *, with_stock: bool) -> None:
        row, call, device = self.row, self._job.run, self._device
        modes: dict[str, stopwatch.Switch] = {}
        if with_stock:
            row.stock.peak_mib = stopwatch.peak_mib(call, device)
            modes = {
                **sdpa_backends.usable(call, expected, device),
                "stock": contextlib.nullcontext,
            }
        modes["boosted"] = functools.partial(runtime.using, self._chosen)  # The slowest switch.
        times = stopwatch.interleave(call, modes, device)
        row.boosted.ms, row.boosted.spread = times.pop("boosted")
        row.stock.ms, row.stock.spread = times.pop("stock", (None, None))
        row.sdpa_ms = {name: time.ms for name, time in times.items()}

    def _judge(self, stock: Tensor | None, boosted: Tensor) -> tuple[str, str | None]:
        row = self.row
        same = stock is not None and compare.agrees(boosted, stock)
        row.difference = _largest_difference(boosted, stock)
        wanted = not same or self._is_reference_affordable()
        reference = _if_it_fits(self._job.reference) if wanted else None
        if reference is None:
            if stock is None:
                return rows.SKIPPED, "only the boosted call fits in memory, so it is unchecked"
            return (rows.OK, None) if same else (rows.WRONG, "the outputs differ")
        row.stock.error = _largest_difference(stock, reference)
        row.boosted.error = _largest_difference(boosted, reference)
        bound = _PLAUSIBLE * max(reference.amax().item(), -reference.amin().item())
        stock_is_right = row.stock.error is not None and row.stock.error <= bound
        if not ((same and stock_is_right) or compare.agrees(boosted, reference.to(boosted.dtype))):
            return rows.WRONG, "the boosted output is not the float64 reference's"
        if stock is None:
            return rows.OK, "the stock call runs out of memory, and the boosted one fits"
        return rows.OK, None if stock_is_right else "the stock output is wrong, the boosted right"

    def _is_reference_affordable(self) -> bool:
        times = [side.ms for side in (self.row.stock, self.row.boosted) if side.ms]
        if not times:
            return True
        return min(times) / 1e3 * stopwatch.float64_slowdown(self._device) < REFERENCE_SECONDS


def _if_it_fits(step: Callable[[], T]) -> T | None:
    try:
        return step()
    except Exception as error:
        if devices.is_out_of_memory(error):
            return None
        raise


def _largest_difference(first: Tensor | None, second: Tensor | None) -> float | None:
    """None where there is no such number: an output is missing, misshapen or not finite."""
    if first is None or second is None or first.shape != second.shape:
        return None
    blocks = (torch.split(t.reshape(-1), compare.BLOCK_ELEMENTS) for t in (first, second))
    gaps = [(a.double() - b.double()).abs().amax() for a, b in zip(*blocks, strict=True)]
    largest = torch.stack(gaps).amax().item()
    return largest if math.isfinite(largest) else None
