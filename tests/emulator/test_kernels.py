"""Our kernels' AMD code, executed in emulation and compared with float64."""

import pytest

from rocm_boost.hardware.architectures import family
from tests.emulator.card import Card
from tests.emulator.cases import CASES
from tests.rig.releases import OLDEST_TRITON

CI_CARDS = ("gfx1151", "gfx1201")
ALL_CARDS = ("gfx1100", *CI_CARDS)


def runs(cases, cards, tiles, triton=None):
    for arch in cards:
        for name, case in cases.items():
            for setting in case.settings(family(arch))[tiles]:
                words = [arch, name, *(label(x) for key, x in setting.items() if key != "family")]
                words += [f"triton{triton}"] if triton else []
                yield pytest.param(arch, case, setting, triton, id="-".join(words))


def label(value):
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    return str(value).removeprefix("torch.")


def pytest_generate_tests(metafunc):
    if metafunc.config.getoption("every_tile"):
        chosen = [
            *runs(CASES, ALL_CARDS, slice(None)),
            *runs(CASES, ALL_CARDS, slice(1), OLDEST_TRITON),
        ]
    else:
        cases = {name: case for name, case in CASES.items() if case.in_ci}
        chosen = list(runs(cases, CI_CARDS, slice(1)))
    metafunc.parametrize(("arch", "case", "setting", "triton"), chosen)


@pytest.mark.slow
def test_matches_float64(compiler, arch, case, setting, triton):
    card = Card(arch, compiler(triton))
    case.check(card, setting)
    if triton:
        assert card.launched[case.kernel].triton_version == triton
