"""Runs the real command and real child processes, on a stand-in card and scripted programs."""

import contextlib
import dataclasses
import json
import time
from pathlib import Path
from unittest import mock

from rocm_boost.bench.models import catalog, comparison, schedule
from rocm_boost.hardware.devices import Device

RADEON = Device(0, "Stand-in Radeon", "gfx1201", 32)
_real_models = catalog.models


@contextlib.contextmanager
def staged(diary, scripts, seconds=60):
    """`scripts` maps a model's name to its script. See `scripted`."""

    def models(size):
        return [
            dataclasses.replace(
                m, builder=json.dumps({"diary": str(diary), **scripts.get(m.name, {})})
            )
            for m in _real_models(size)
        ]

    with (
        mock.patch.object(catalog, "models", models),
        mock.patch.multiple(
            comparison, PROGRAM="tests.bench.models.scripted:Program", _CHECK_SECONDS=0.3
        ),
        mock.patch.multiple(
            schedule, find_card=lambda: schedule.Card(RADEON, 16 * 2**30), SECONDS=seconds
        ),
    ):
        yield


def events(diary):
    lines = diary.read_text(encoding="utf-8").split("\n")[:-1] if diary.exists() else []
    return [json.loads(line) for line in lines]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def survivors(diary):
    def is_running(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
        except OSError:
            return False

    return {event["pid"] for event in events(diary) if "pid" in event and is_running(event["pid"])}
