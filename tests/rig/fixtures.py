"""Fixtures for every folder. Each imports what it needs, since torch and the hosts are slow to."""

import pytest


@pytest.fixture
def fused():
    from tests.rig import attention

    with attention.fused_kernel() as queries:
        yield queries


@pytest.fixture
def faulty():
    from tests.rig import attention

    with attention.faulty_kernel() as queries:
        yield queries


@pytest.fixture
def scripted(monkeypatch):
    from tests.rig.scripted_trial import ScriptedTrial

    with ScriptedTrial(monkeypatch).running() as scripted:
        yield scripted


@pytest.fixture
def installation(tmp_path, monkeypatch):
    from tests.rig.installation import Installation  # It imports torch, before that can be hidden.

    return Installation(tmp_path, monkeypatch)
