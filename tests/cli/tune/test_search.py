"""`tune` and `tune -- COMMAND`, in real processes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rocm_boost import cli, installed
from rocm_boost.cli.tune import search
from rocm_boost.hardware.devices import Device
from rocm_boost.report import probe
from rocm_boost.settings import Settings
from rocm_boost.tuning import formats, results, store
from rocm_boost.tuning.results import STOCK, Candidate, Key, Result, Stack, Timing
from tests import rig

PROGRAMS = [sys.executable, "-m", "tests.cli.tune.tuned_programs"]
CARD = Device(0, "Stand-in gfx942", "gfx942", 20)
FOUND = Result(
    Key(Stack.of(CARD, installed.releases("diffusers")), "diffusers.dispatch", "a shape", "a size"),
    Candidate("kv-layout"),
    (Timing(STOCK, results.TIMED, 3.0), Timing(Candidate("kv-layout"), results.TIMED, 2.0)),
    tuned=True,
)
# Stores results, starts a candidate for the last, then reports each signal until its input ends.
LISTENER = """
import os, signal, sys
from rocm_boost import runtime
from rocm_boost.tuning import crashes, formats, results, store
found = formats.loads(sys.argv[1].encode())
with runtime.using(runtime.read_settings(os.environ)):
    store.current().update(found)
    crashes._path(found[-1].key).write_text('["kv-layout", {}]')
for number in signal.SIGINT, signal.SIGUSR1:
    signal.signal(number, lambda number, _: os.write(1, b"%d\\n" % number))
print("ready", flush=True)
sys.stdin.read()
"""


def start(*words, home, cwd=None):
    env = {"ROCM_BOOST_HOME": home, "ROCM_BOOST_DISABLE": "attention-kernel"}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(
        [*PROGRAMS, "tune", *words],
        env=rig.environment(env=env),
        cwd=cwd,
        text=True,
        start_new_session=True,
        **pipes,
    )


@pytest.fixture
def tune(capfd, monkeypatch):
    monkeypatch.setattr(search, "find_gpus", lambda _: ([CARD], ""))

    def run(*words, code=0):
        returned = cli.main(["tune", *map(str, words)])
        said = "".join(capfd.readouterr())
        assert returned == code, said
        return " ".join(said.split())

    return run


@pytest.mark.slow
def test_a_commands_workers_are_tuned_and_its_streams_and_status_pass(tmp_path):
    process = start("--", *PROGRAMS, "launcher", "--", "--json", home="relative", cwd=tmp_path)
    out, err = process.communicate("typed", timeout=300)
    assert (process.returncode, out) == (7, "TYPED ['--', '--json']\n"), err
    (found,) = store.Store(tmp_path / "relative").load().values()
    assert found.tuned
    assert "measuring diffusers.dispatch" in err
    assert f"{found.ms(STOCK):.3f}" in err.partition("before ms")[2]


@pytest.mark.slow
def test_the_built_in_search_outlives_a_candidate_that_crashes(boost_home):
    process = start(home=boost_home)
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    (found,) = store.Store(boost_home).load().values()
    assert found.tuned
    assert list(found.dropped) == [Candidate.of("chunking", {"rows": 256})]
    assert err.count("[2/2] good") == 2
    assert "skipped: RuntimeError" in err
    assert "1 crashed" in out
    assert max(map(len, out.splitlines())) < 80


@pytest.mark.slow
def test_each_signal_arrives_once_and_what_was_found_is_shown(boost_home):
    unfinished = Result(FOUND.key._replace(size="another size"))
    stored = formats.dumps([FOUND, unfinished])
    process = start("--", sys.executable, "-c", LISTENER, stored, home=boost_home)
    try:
        assert process.stdout.readline() == "ready\n"
        # Ctrl-C, with `tune` held back so that a copy could not merge with the original.
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        os.killpg(process.pid, signal.SIGINT)
        heard = process.stdout.readline()
        process.send_signal(signal.SIGCONT)
        assert int(heard) == signal.SIGINT
        for number in (signal.SIGUSR1, signal.SIGINT):
            process.send_signal(number)
            assert int(process.stdout.readline()) == number
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    finally:
        out, err = process.communicate(timeout=60)
    assert out == ""
    assert "1.50x" in err
    assert "now: kv-layout" in err
    assert list(store.Store(boost_home).load().values()) == [FOUND, unfinished]
    assert not list(boost_home.rglob("*.running"))


def test_a_signal_that_nohup_ignores_stays_ignored_for_the_command(tune):
    ask = "import signal; print('hang-up:', signal.getsignal(signal.SIGHUP).name)"
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert "hang-up: SIG_IGN" in tune("--", sys.executable, "-c", ask)
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_command_that_cannot_start(tune, tmp_path):
    assert "cannot run" in tune("--", tmp_path / "absent", code=127)
    assert "measured" not in tune("--", Path(__file__), code=126)


def test_it_says_why_nothing_was_measured(tune, boost_home, monkeypatch):
    nothing = ("--", sys.executable, "-c", "pass")
    said = tune(*nothing)
    assert "made no call" in said
    assert "already" not in said
    assert "hook does not run" in tune("--", sys.executable, "-S", "-c", "pass")
    assert "not installed in the Python" in tune("--", "true")
    store.Store(boost_home).update([FOUND])
    assert "tuned already" in tune(*nothing)
    monkeypatch.setenv("ROCM_BOOST_DISABLE", "trial")
    assert "turns trials off" in tune(*nothing)
    assert "turns trials off" in tune(code=1)


def test_a_search_that_fails_outside_a_trial_is_not_restarted(tune, monkeypatch):
    monkeypatch.setattr(search, "EXAMPLES", ["sh", "-c", "echo attempt; exit 3"])
    said = tune(code=1)
    assert said.count("attempt") == 1
    assert "exit status 3" in said


def test_a_store_that_cannot_keep_results_stops_it_before_the_search(tune, boost_home, tmp_path):
    (boost_home / "results.json").write_text("{")
    assert "--reset" in tune("--", "touch", tmp_path / "ran", code=1)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("build", [{}, {"hip": "7.1"}, {"cuda": "13"}])
def test_without_a_gpu_it_says_so_and_runs_nothing(build, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(installed, "torch_build", lambda: installed.TorchBuild("2.11", **build))
    monkeypatch.setattr(probe, "ask", lambda **_: probe.Probe())
    for words in ([], ["--", "touch", str(tmp_path / "ran")]):
        assert cli.main(["tune", *words]) == 1
        assert "no GPU" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


def test_another_vendors_gpu_is_tuned_only_under_a_simulated_architecture(monkeypatch):
    monkeypatch.setattr(installed, "torch_build", lambda: installed.TorchBuild("2.11", cuda="13"))
    monkeypatch.setattr(probe, "ask", lambda **_: probe.Probe(gpus={0: Device(0, "H100")}))
    assert search.find_gpus(Settings())[0] == []
    (gpu,), _ = search.find_gpus(Settings(arch="gfx1100"))
    assert gpu.arch == "gfx1100"
