import pytest

from tests.tuning.track import Track


@pytest.fixture
def track(monkeypatch):
    with Track(monkeypatch).running() as track:
        yield track
