"""A Triton that is too old, or that imports and cannot build its launcher."""

import pytest
from triton.runtime import build

import rocm_boost
from rocm_boost import installed
from tests.rig.boost import boosted
from tests.rig.installation import patch

KERNEL = "attention-kernel"


@pytest.fixture
def no_compiler(scripted, monkeypatch, tmp_path):
    """Our kernel's first launch runs Triton's own build step, which finds no compiler."""
    monkeypatch.setenv("CC", str(tmp_path / "cl.exe"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    scripted.kernel = lambda *_, **__: build.compile_module_from_src("int x;", "launcher")


def triton_is(monkeypatch, release):
    version = installed.version
    monkeypatch.setattr(installed, "version", lambda n: release if n == "triton" else version(n))


@pytest.mark.usefixtures("no_compiler")
def test_a_missing_compiler_is_found_once_and_the_other_candidates_still_race(scripted):
    """unslothai/unsloth#7704"""
    scripted.seconds["chunking"], launches = 1e-3, 0
    with boosted() as boost:
        for head_dim in (32, 64, 128):
            inputs = scripted.inputs(head_dim=head_dim)
            scripted.assert_right(scripted.call(inputs), inputs)
            launches += scripted.ran.count("kernel")
        assert "cl.exe" in patch(rocm_boost.status(), KERNEL)["reason"]
        stored = scripted.stored()
    assert launches == 1
    assert [result.choice.patch for result in stored] == ["chunking"] * 3
    assert "failed" not in {timing.outcome for result in stored for timing in result.timings}
    (warning,) = boost.warnings
    assert "C compiler" in warning


@pytest.mark.parametrize("enable", [None, KERNEL], ids=["stored", "enabled"])
def test_a_winner_is_not_banned_for_a_missing_compiler(scripted, enable, request):
    scripted.seconds["kernel"], working = 1e-3, scripted.kernel
    with boosted():
        scripted.call()
    request.getfixturevalue("no_compiler")
    with boosted(enable=enable) as boost:
        for tokens in (600, 601, 600):
            inputs = scripted.inputs(tokens)
            scripted.assert_right(scripted.call(inputs), inputs)
    assert (boost.calls(KERNEL), len(boost.warnings)) == (0, 1)
    scripted.kernel = working
    with boosted() as boost:
        scripted.call()
    assert boost.calls(KERNEL) == 1


@pytest.mark.parametrize(
    ("card", "release", "reason"),
    [
        ("gfx1100", "3.4.0", "Triton 3.4.0 is too old: our kernels need 3.5"),
        ("gfx1100", "3.5.0+rocm7.1.0.git0a1b2c3", None),
        ("gfx1100", "3.10.0", None),
        ("gfx1170", "3.8.0", "Triton 3.8.0 is too old for gfx1170: our kernels need 3.9"),
        ("gfx1170", "3.9.0", None),
    ],
)
def test_an_older_triton_is_never_run_and_status_says_why(
    scripted, monkeypatch, card, release, reason
):
    scripted.machine.cards = [card]
    triton_is(monkeypatch, release)
    with boosted():
        found = patch(rocm_boost.status(), KERNEL)
        scripted.call()
    assert found["state"] == ("off" if reason else "trial")
    assert not reason or reason in found["reason"]
    assert ("kernel" in scripted.ran) == (not reason)
