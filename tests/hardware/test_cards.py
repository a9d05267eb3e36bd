"""Naming a process's GPU without starting it."""

import pytest

from rocm_boost.hardware import cards, kfd
from tests.rig.installation import running_on


def archs(count):
    return [card and card.arch for card in map(cards.at, range(count))]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ["gfx90a", "gfx1101", None]),
        ({"HIP_VISIBLE_DEVICES": "1"}, ["gfx1101", None, None]),
        ({"ROCR_VISIBLE_DEVICES": "1,0"}, ["gfx1101", "gfx90a", None]),
        ({"HIP_VISIBLE_DEVICES": "1", kfd.OVERRIDE: "11.0.0"}, ["gfx1100", None, None]),
    ],
    ids=str,
)
def test_before_the_gpu_starts_it_goes_by_the_driver(installation, variables, expected):
    installation.driver_lists("gfx90a", "gfx1101")
    for name, value in variables.items():
        installation.setenv(name, value)
    with running_on("gfx90a", "gfx1101", started=False) as (machine, _):
        assert (archs(3), machine.started) == (expected, False)


@pytest.mark.usefixtures("installation")
def test_without_the_drivers_list_only_a_started_torch_can_tell():
    with running_on("gfx1201", started=False) as (machine, _):
        assert (archs(1), machine.started) == ([None], False)
        machine.start()
        assert archs(2) == ["gfx1201", None]
