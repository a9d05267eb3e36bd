"""Who is blamed when a process dies during a trial."""

import json
import signal

import pytest

import rocm_boost
from rocm_boost.dispatch.patch_at_site import PatchAtSite
from rocm_boost.tuning.store import Store
from tests import rig
from tests.rig.boost import boosted, no_limits

pytestmark = pytest.mark.slow
SHIPPED = {"arch": "gfx1201", "set": no_limits("chunking")}
# Each forked child dies at one moment. A way's first runs are its check, and later ones the race.
CHILDREN = """
    import atexit, itertools, json, os, signal, sys, threading, time
    import pytest
    from tests.rig.boost import boosted
    from tests.rig.scripted_trial import ScriptedTrial

    def die(home, way, at, number, manner):
        runs = itertools.count(1)

        def fault(output):
            if next(runs) == at:
                os.kill(os.getpid(), number)
                if manner == "handled":  # The signal has ended Triton's compiler too.
                    raise RuntimeError("the compiler was killed")
                time.sleep(60)
            return output

        if manner == "handled":
            signal.signal(number, lambda *_: None)
        if manner == "exits":  # As at the end of any program, which a forked child would skip.
            signal.signal(number, lambda *_: (atexit._run_exitfuncs(), os._exit(0)))
            atexit._clear()
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
        with ScriptedTrial(pytest.MonkeyPatch()).running() as scripted:
            with boosted(home=home, **json.loads(sys.argv[1])):
                scripted.faults[way] = fault
                worker = threading.Thread(target=scripted.call)
                worker.daemon = True
                worker.start() if manner in ("thread", "exits") else worker.run()
                while worker.is_alive():
                    time.sleep(0.01)

    endings = []
    for case in json.loads(sys.argv[2]):
        if (child := os.fork()) == 0:
            die(*case)
            os._exit(0)
        endings.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    print(json.dumps(endings))
"""
TERM, KILL, SEGV = map(int, (signal.SIGTERM, signal.SIGKILL, signal.SIGSEGV))
DEATHS = {
    "terminated in a check": (("kernel", 1, TERM, "main"), -TERM, []),
    "terminated in the race": (("chunking", 8, TERM, "main"), -TERM, []),
    "terminated in a thread's race": (("chunking", 8, TERM, "thread"), -TERM, []),
    "hung up": (("kernel", 1, int(signal.SIGHUP), "main"), -signal.SIGHUP, []),
    "the program handles the signal": (("kernel", 1, TERM, "handled"), 0, []),
    "Ctrl-C, beside a daemon thread": (("chunking", 1, int(signal.SIGINT), "exits"), 0, []),
    "crashed in a check": (("kernel", 1, KILL, "main"), -KILL, ["attention-kernel"]),
    "crashed in the race": (("kv-layout", 4, SEGV, "main"), -SEGV, ["kv-layout"]),
    "crashed in the stock call": (("stock", 6, KILL, "main"), -KILL, []),
}


@pytest.fixture(scope="module")
def died(tmp_path_factory):
    homes = {name: str(tmp_path_factory.mktemp("home")) for name in DEATHS}
    cases = [[homes[name], *death] for name, (death, _, _) in DEATHS.items()]
    endings = rig.run(CHILDREN, args=[json.dumps(SHIPPED), json.dumps(cases)]).json
    return {name: (homes[name], ending) for name, ending in zip(DEATHS, endings, strict=True)}


@pytest.mark.parametrize("name", DEATHS)
def test_only_a_candidate_that_crashed_is_banned(died, scripted, name, monkeypatch):
    (home, ending), (_, expected_ending, banned) = died[name], DEATHS[name]
    assert ending == expected_ending
    monkeypatch.setenv("ROCM_BOOST_HOME", home)
    with boosted(**SHIPPED):
        (told,) = rocm_boost.status()["measured"]["results"]
        assert [candidate.split()[0] for candidate in told["crashed"]] == banned
        scripted.assert_right(scripted.call())
        (result,) = scripted.stored()
    assert [candidate.patch for candidate in result.dropped] == banned
    assert (result.choice.patch, result.is_open) == ("chunking", False)


def test_a_trial_leaves_the_programs_signal_handler_working(scripted):
    received = []
    before = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        with boosted():
            scripted.call()
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (received, scripted.choice()) == ([signal.SIGTERM], "stock")


def test_a_handler_that_is_set_during_another_threads_trial_stays():
    program = """
        import signal, tempfile, threading
        from rocm_boost.tuning import signals

        barrier = threading.Barrier(2)

        def trial():
            with tempfile.TemporaryFile() as file, signals.noted_in(file):
                barrier.wait(), barrier.wait()

        (thread := threading.Thread(target=trial)).start()
        barrier.wait()
        signal.signal(signal.SIGTERM, lambda *_: print('"handled"'))
        barrier.wait(), thread.join()
        signal.raise_signal(signal.SIGTERM)
    """
    assert rig.run(program).json == "handled"


@pytest.mark.parametrize("way", ["stock", "kernel"])
def test_what_the_programs_signal_handler_raises_reaches_it_and_bans_nothing(scripted, way):
    def time_out(*_):
        del scripted.faults[way]
        raise TimeoutError

    scripted.faults[way] = lambda _: signal.raise_signal(signal.SIGUSR1)
    before = signal.signal(signal.SIGUSR1, time_out)
    try:
        with boosted() as boost, pytest.raises(TimeoutError):
            scripted.call()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (scripted.outcomes(), boost.warnings) == ({}, [])


@pytest.fixture
def time_out():
    """Sends a signal whose handler raises, as a program's timeout does."""

    def handler(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, handler)
    yield lambda *_: signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize(("owner", "step"), [(Store, "get"), (PatchAtSite, "admits")])
def test_a_handlers_error_during_a_decision_reaches_the_program(
    scripted, monkeypatch, time_out, owner, step
):
    with boosted() as boost:
        with monkeypatch.context() as patch:
            patch.setattr(owner, step, time_out)
            with pytest.raises(TimeoutError):
                scripted.call()
        scripted.call()
    assert (scripted.choice(), boost.warnings) == ("stock", [])


def test_a_handlers_error_inside_a_winner_reaches_the_program_and_bans_nothing(scripted, time_out):
    scripted.seconds["kernel"] = 5e-3
    with boosted() as boost:
        scripted.call()
        scripted.faults["kernel"] = time_out
        with pytest.raises(TimeoutError):
            scripted.call()
        scripted.faults.clear()
        scripted.assert_right(scripted.call())
    assert (scripted.ran, scripted.choice(), boost.warnings) == (["kernel"], "attention-kernel", [])
