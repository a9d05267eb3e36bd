"""Experimental fused attention is switched on only after a child has shown that it works."""

import os
import sys

import pytest

import rocm_boost
from rocm_boost import installed
from rocm_boost.hardware import child, devices
from rocm_boost.patches import aotriton
from rocm_boost.tuning import conditions, store
from rocm_boost.tuning.results import Candidate, Key, Result, Stack, Timing
from tests.rig.installation import EXPERIMENTAL, advice, patch, running_on, status_on
from tests.rig.rocm_torch import rocm_torch


@pytest.fixture
def checks(monkeypatch):
    """The devices that were checked, by a child that always finds the kernel right."""
    asked = []

    def answers(function, arguments, seconds, variables):
        asked.extend(arguments)
        yield True

    monkeypatch.setattr(child, "answers", answers)
    return asked


def answering(monkeypatch, works):
    monkeypatch.setattr(child, "answers", lambda *_: (answer for answer in [works]))


def value_on(*cards, **variables):
    with running_on(*cards, **variables):
        return os.environ.get(EXPERIMENTAL)


def outcomes():
    found = store.Store(store.default_folder(os.environ["ROCM_BOOST_HOME"])).load()
    return [timing.outcome for result in found.values() for timing in result.timings]


HEADER = "".join(
    f"#define AOTRITON_VERSION_{part}\n" for part in ("MAJOR 0", "MINOR 12", "PATCH 1")
)


@pytest.mark.parametrize(
    ("files", "version"),
    [
        ({"lib/libaotriton_v2.so": "", "lib/libaotriton_v2.so.0.11.2": ""}, (0, 11, 2)),
        ({"lib/aotriton_v2.dll": "", "include/aotriton/config.h": HEADER}, (0, 12, 1)),
        ({"lib/libaotriton_v2.so": ""}, ()),
        ({}, None),
    ],
)
def test_the_version_comes_from_files(installation, files, version):
    installation.install("torch", files)
    assert installed.aotriton_version() == version


@pytest.mark.parametrize(
    ("version", "tried"),
    [
        ("0.10.0", "1101 1150 1200"),
        ("0.11.0", "1101 1102 1150 1200"),
        ("0.11.1", "1101 1102 1103 1150 1200"),
        ("0.11.2", "1101 1102 1103 1150 1152 1153 1200"),
        ("0.12.0", "1101 1102 1103 1150 1152 1153 1200"),
        ("0.13.5", "1101 1102 1103 1150 1152 1153 1200"),
        ("0.14.0", "1101 1102 1103 1150 1152 1153 1200"),
        ("0.99.0", "1100 1101 1102 1103 1150 1152 1153 1200 1201"),
    ],
)
@pytest.mark.slow
def test_only_experimental_cards_are_tried(installation, checks, version, tried):
    installation.bundle_aotriton(version)
    cards = ["942", "1030", "1100", "1101", "1102", "1103", "1150", "1151", "1152", "1153"]
    assert [card for card in [*cards, "1200", "1201"] if value_on(f"gfx{card}")] == tried.split()
    assert len(checks) == len(tried.split())


@pytest.mark.parametrize("harmed", ["gfx1100", "gfx1151", RuntimeError("no such device")])
@pytest.mark.parametrize("enable", [None, "aotriton"])
def test_never_beside_a_card_that_it_may_harm(installation, checks, harmed, enable):
    installation.bundle_aotriton("0.11.0")
    assert value_on("gfx1200", harmed, enable=enable) is None
    assert checks == []


@pytest.mark.parametrize(
    ("variables", "value"),
    [({"disable": "trial"}, None), ({"disable": "aotriton"}, None), ({"enable": "aotriton"}, "1")],
)
def test_settings_that_need_no_check(installation, checks, variables, value):
    installation.bundle_aotriton("0.11.2")
    assert value_on("gfx1200", **variables) == value
    assert checks == []


def test_the_users_value_wins(installation, checks):
    installation.bundle_aotriton("0.11.2")
    installation.setenv(EXPERIMENTAL, "0")
    assert (value_on("gfx1200"), checks) == ("0", [])


def test_the_answer_is_kept_until_aotriton_changes(installation, checks):
    installation.bundle_aotriton("0.11.2")
    installation.driver_lists("gfx1200")
    assert patch(status_on("gfx1200", started=False), "aotriton")["state"] == "trial"
    assert [value_on("gfx1200"), value_on("gfx1200", disable="trial")] == ["1", "1"]
    assert patch(status_on("gfx1200", started=False), "aotriton")["state"] == "on"
    assert len(checks) == 1
    installation.bundle_aotriton("0.10.0")
    assert value_on("gfx1200", disable="trial") is None


def test_a_yes_from_the_check_of_narrow_heads_alone_is_not_trusted(installation, monkeypatch):
    installation.bundle_aotriton("0.13.0")
    answering(monkeypatch, False)
    with running_on("gfx1101", disable="aotriton"):
        key = Key(
            Stack.of(devices.get(0), installed.releases("torch")),
            "torch",
            "fused attention",
            "AOTriton 0.13.0",
        )
        store.current().put(
            Result(key, Candidate("aotriton"), (Timing(Candidate("aotriton"), "untimed"),))
        )
    assert value_on("gfx1101", disable="trial") is None
    assert (value_on("gfx1101"), outcomes()) == (None, ["wrong"])


@pytest.mark.parametrize("cause", ["tune", "new kernel images"])
def test_a_no_is_reopened(installation, monkeypatch, cause):
    installation.bundle_aotriton("0.13.0")
    answering(monkeypatch, False)
    report = status_on("gfx1101", tuning="1")
    assert patch(report, "aotriton")["reason"] == "fused attention failed its check on gfx1101"
    answering(monkeypatch, True)
    assert value_on("gfx1101") is None
    if cause == "tune":
        assert value_on("gfx1101", tuning="1") == "1"
    else:
        installation.install(
            "torch", {"lib/aotriton.images/amd-gfx110x/flash/attn_fwd.zip": "kernels"}
        )
    assert value_on("gfx1101") == "1"


def test_gfx1151_needs_no_tip_with_aotriton_0_14(installation):
    installation.bundle_aotriton("0.14.0")
    assert not advice(status_on("gfx1151"), "aotriton-gfx1151")


def test_a_misdetected_card_gets_its_check(installation, checks):
    installation.bundle_aotriton("0.11.2")
    assert (value_on("gfx1300", arch="gfx1200"), checks) == ("1", ["cuda:0"])


@pytest.mark.parametrize(
    ("fault", "value", "outcome"),
    [
        ("", "1", "untimed"),
        ("zeros", None, "wrong"),
        ("wide-garbage", None, "wrong"),
        ("crash", None, "failed"),
        ("hang", None, "failed"),
        ("full", None, "skipped"),
    ],
)
@pytest.mark.slow
def test_a_real_child_decides(installation, fault, value, outcome):
    installation.bundle_aotriton("0.11.2")
    installation.children_see(f"gfx1036/raise gfx1200/{fault}")
    limit = "aotriton.seconds=4" if fault == "hang" else "aotriton.seconds=200"
    assert value_on("gfx1036", "gfx1200", set=limit) == value
    assert outcomes() == [outcome]
    assert fault == "hang" or set(installation.events) == {"start", "work on 1, experimental=1"}
    if outcome != "skipped":
        before = installation.events
        assert value_on("gfx1036", "gfx1200") == value
        assert installation.events == before


def test_a_check_that_took_the_machine_down_is_not_repeated(
    installation, checks, monkeypatch, boost_home
):
    installation.bundle_aotriton("0.11.2")
    on_record = {}

    def interrupted(card):
        on_record.update({path: path.read_bytes() for path in boost_home.glob("results/*")})
        raise KeyboardInterrupt

    with monkeypatch.context() as temporarily:
        temporarily.setattr(aotriton, "_check", interrupted)
        with pytest.raises(KeyboardInterrupt):
            value_on("gfx1200")
    assert outcomes() == ["skipped"]
    for path, data in on_record.items():
        path.write_bytes(data)
    assert "aotriton" in advice(status_on("gfx1200"), "crashed")
    assert (value_on("gfx1200", tuning="1"), checks, outcomes()) == (None, [], ["crashed"])


def test_it_never_waits_for_another_process(installation, checks):
    installation.bundle_aotriton("0.11.2")
    with running_on("gfx1200", started=False) as (machine, _):
        with rocm_torch("gfx1200"):
            card = devices.get(0)
        with conditions.sole_use(card):
            machine.start()
        assert patch(rocm_boost.status(), "aotriton")["state"] == "off"
    assert checks == []


def test_a_frozen_program_is_not_started_again(installation, monkeypatch):
    installation.bundle_aotriton("0.11.2")
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert (value_on("gfx1200"), outcomes()) == (None, ["skipped"])
