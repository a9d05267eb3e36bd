"""The search cutoff is set as the GPU starts, for the right mixes of cards."""

import os

import pytest

import rocm_boost
from tests.rig.boost import boosted
from tests.rig.installation import CUTOFF, patch, running_on

pytestmark = pytest.mark.usefixtures("installation")


@pytest.mark.parametrize(
    ("cards", "value"),
    [
        (["gfx1100"], "1"),
        (["gfx1151"], "1"),
        (["gfx1201", "gfx1103"], "1"),
        (["gfx1036", "gfx1201"], "1"),
        (["gfx90c:xnack-", "gfx1100"], "1"),
        (["gfx1201", "gfx1035"], "1"),
        (["gfx1170"], "1"),
        (["gfx1171"], "1"),
        (["gfx1036"], None),
        (["gfx1030"], None),
        (["gfx942:sramecc+:xnack-"], None),
        (["gfx1250"], None),
        (["gfx1300"], None),
        (["gfx1201", "gfx90a"], None),
        (["gfx1201", "gfx1030"], None),
        (["gfx1201", RuntimeError("no such device")], None),
        ([], None),
    ],
)
def test_mixes_of_gpus(cards, value):
    with running_on(*cards, started=False) as (machine, boost):
        assert CUTOFF not in os.environ
        assert not machine.started
        machine.start()
        assert os.environ.get(CUTOFF) == value
        assert patch(rocm_boost.status(), "miopen")["state"] == ("on" if value else "off")
    assert CUTOFF not in os.environ
    assert boost.warnings == []


@pytest.mark.parametrize(("users", "in_force"), [("0", "0"), ("1", "1"), ("", "1")])
@pytest.mark.parametrize("enable", [None, "miopen"])
def test_the_users_value_wins_and_is_there_afterwards(installation, users, in_force, enable):
    installation.setenv(CUTOFF, users)
    with running_on("gfx1201", enable=enable):
        assert os.environ[CUTOFF] == in_force
    assert os.environ[CUTOFF] == users


def test_a_value_set_after_ours_wins_too():
    with running_on("gfx1201"):
        os.environ[CUTOFF] = "0"
        assert f"{CUTOFF}=0" in patch(rocm_boost.status(), "miopen")["reason"]
    assert os.environ[CUTOFF] == "0"


@pytest.mark.parametrize(
    ("variables", "value"),
    [({"arch": "gfx1201"}, "1"), ({"arch": "gfx942"}, None), ({"enable": "miopen"}, "1")],
)
def test_arch_and_enable_do_not_wait_for_the_gpu(variables, value):
    with running_on("gfx90a", started=False, **variables) as (machine, _):
        assert os.environ.get(CUTOFF) == value
        assert not machine.started


def test_the_kill_switch_beats_everything():
    with running_on("gfx1201", disable="miopen", enable="miopen"):
        assert CUTOFF not in os.environ
        assert patch(rocm_boost.status(), "miopen")["state"] == "disabled"


def test_a_decision_that_is_still_queued_obeys_the_latest_settings():
    with running_on("gfx1201", started=False) as (machine, _), boosted(disable="miopen"):
        machine.start()
        assert CUTOFF not in os.environ
    with running_on("gfx1201", started=False) as (machine, _):
        pass
    machine.start()
    assert CUTOFF not in os.environ


@pytest.mark.slow
def test_it_is_set_inside_torchs_own_start_up_and_deactivate_takes_it_back(installation):
    program = f"""
        import json, os, torch, rocm_boost
        from rocm_boost.hardware import devices

        seen = [os.environ.get("{CUTOFF}"), torch.cuda.is_initialized()]
        look = lambda *_: seen.append(os.environ.get("{CUTOFF}"))
        torch.cuda._lazy_call(lambda: devices.when_started(look))  # It must not deadlock there.
        torch.cuda.init()
        for step in (rocm_boost.deactivate, rocm_boost.activate):
            step()
            look()
        print(json.dumps(seen))
    """
    assert installation.run(program, "gfx1036 gfx1201", timeout=120).json == [
        None,
        False,
        "1",
        None,
        "1",
    ]
