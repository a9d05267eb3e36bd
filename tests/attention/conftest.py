import sys

import pytest

from tests.attention import support


@pytest.fixture(autouse=True)
def forget_graphs():
    """A graph keeps the decisions of the settings that it was traced under."""
    yield
    if "torch._dynamo" in sys.modules:
        sys.modules["torch._dynamo"].reset()


@pytest.fixture
def fused():
    with support.fused_kernel() as queries:
        yield queries


@pytest.fixture
def faulty():
    with support.faulty_kernel() as queries:
        yield queries
