import pytest

from tests.emulator.compiler import Compiler


def pytest_addoption(parser):
    parser.addoption(
        "--every-tile",
        action="store_true",
        help="emulate every shipped tile on three cards, and the oldest Triton's first tiles",
    )


@pytest.fixture(scope="session")
def compiler():
    """A function that gives the compiler of a Triton release: by default, the installed one."""
    started = {}

    def of_release(version=None):
        if version not in started:
            started[version] = Compiler(version)
        return started[version]

    yield of_release
    for each in started.values():
        each.close()
