"""When a record is written, whose it is, and that it never hurts the program."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

import rocm_boost
from rocm_boost.runs import folder
from tests import rig
from tests.rig.records import recorded_runs

USES_THE_GPU = "import torch; torch.cuda.init()"
TRACES = "[os.getenv('_ROCM_BOOST_RUN') is not None, len(sys._current_frames())]"
RDNA = {"MINIMAL_CARD": "gfx1201", "ROCM_BOOST_DISABLE": "torch.sdpa torch.conv3d"}


def runs_of(minimal):
    return recorded_runs(minimal.folder / "home")


def run(minimal, program, **variables):
    return minimal.run(program, env=RDNA | variables)


def test_a_program_that_uses_the_gpu_is_recorded_with_why_nothing_applied(minimal_on_any_python):
    run(minimal_on_any_python, f"{USES_THE_GPU}; say(0)")
    (found,) = runs_of(minimal_on_any_python)
    assert (found["program"], found["archs"], found["ended"]) == ("program.py", ["gfx1201"], True)
    assert [patch["name"] for patch in found["patches"] if patch["applied"]] == ["miopen"]
    assert found["reasons"] == ["no call came that one could take"]
    assert found["estimated_seconds_saved"] is None


def test_a_process_that_only_imports_gets_no_thread_and_no_file(minimal):
    program = f"import os, vllm.ray.ray_env; say({TRACES})"
    assert run(minimal, program) == [True, 1]
    assert not (minimal.folder / "home").exists()


def test_nothing_is_written_while_a_program_rests(minimal):
    program = f"""
        import time
        from rocm_boost.runs import folder
        writes, write = [], folder.write
        folder.write = lambda *arguments: writes.append(write(*arguments))
        {USES_THE_GPU}
        while not writes:
            time.sleep(0.01)
        time.sleep(1)
        say(len(writes))
    """
    assert run(minimal, program) == 1


@pytest.mark.parametrize("switch", ["runs", "all", "1"])
def test_the_kill_switch(minimal, switch):
    program = f"import os; {USES_THE_GPU}; say({TRACES})"
    assert run(minimal, program, ROCM_BOOST_DISABLE=switch, MINIMAL_CARD="gfx942") == [
        False,
        1,
    ]
    assert not (minimal.folder / "home" / "runs").exists()


def test_deactivating_takes_the_variable_back(minimal):
    program = f"import os, torch, rocm_boost; rocm_boost.deactivate(); say({TRACES})"
    assert run(minimal, program) == [False, 1]


def test_switching_off_midway_ends_the_record(minimal):
    program = f"""
        import os
        {USES_THE_GPU}
        os.environ["ROCM_BOOST_DISABLE"] = "all"
        import vllm.ray.ray_env
        say(os.getenv("_ROCM_BOOST_RUN"))
    """
    assert run(minimal, program) is None
    assert [found["ended"] for found in runs_of(minimal)] == [True]


def test_a_program_that_activates_again_stays_one_run(minimal):
    program = f"""
        import subprocess, rocm_boost
        {USES_THE_GPU}
        rocm_boost.deactivate()
        rocm_boost.activate()
        say(subprocess.call([sys.executable, "-c", {USES_THE_GPU!r}]))
    """
    run(minimal, program)
    assert [found["processes"] for found in runs_of(minimal)] == [2]


def test_a_card_without_trials_is_told_of_tune(minimal):
    run(minimal, f"{USES_THE_GPU}; say(0)", MINIMAL_CARD="gfx942")
    assert runs_of(minimal)[0]["reasons"] == ["gfx942 gets trials only under `rocm-boost tune`"]


def test_calls_on_the_cpu_of_a_rocm_machine_start_nothing(installation):
    program = """
        import json, torch
        from diffusers.models.attention_dispatch import dispatch_attention_fn
        from rocm_boost.state import process
        query = torch.randn(1, 8, 1, 64, dtype=torch.bfloat16)
        dispatch_attention_fn(query, query, query)
        print(json.dumps([bool(process.obstacles), process.recorder.file]))
    """
    assert installation.run(program, "gfx1100").json == [True, None]


def test_the_program_meets_no_thread_of_ours(minimal_on_any_python):
    program = f"""
        import os, signal, threading, time
        {USES_THE_GPU}
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.1)
        say([threading.active_count(), signal.sigwait([signal.SIGTERM]).name])
    """
    assert run(minimal_on_any_python, program) == [1, "SIGTERM"]


def test_green_threads_that_come_after_torch_never_run_the_writer(minimal):
    """As gevent's do, in a server that loads its application first."""
    program = """
        import _thread, threading, torch
        _thread.start_new_thread = threading._start_new_thread = lambda *_: sys.exit("green")
        torch.cuda.init()
        say(0)
    """
    run(minimal, program)
    assert len(runs_of(minimal)) == 1


def test_a_full_disk_leaves_no_litter_and_status_says_so(minimal, monkeypatch):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    run(minimal, f"{limit}; {USES_THE_GPU}; say(0)", PYTHONDONTWRITEBYTECODE="1")
    assert list((minimal.folder / "home" / "runs").iterdir()) == []
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1, free=0))
    assert rocm_boost.status()["record"]["error"].endswith("the disk is full")


def test_a_program_sees_its_own_run(minimal):
    program = f"""
        import rocm_boost
        {USES_THE_GPU}
        say([[run["program"], run["ended"]] for run in rocm_boost.status()["runs"]])
    """
    assert run(minimal, program) == [["program.py", False]]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["private/app.py"], "app.py"),
        (["-m", "private.app"], "private.app"),
        (["-um", "early.app"], "early.app"),
        (["-X", "utf8", "-mearly"], "early"),
        (["-c", f"{USES_THE_GPU} # secret"], "python"),
    ],
)
def test_it_holds_the_programs_name_and_no_argument(minimal, command, name):
    files = ("private/app.py", "early/__init__.py", "early/app.py", "early/__main__.py")
    minimal.write(dict.fromkeys(files, USES_THE_GPU))
    minimal.start(*command, "-m", "secret", "--prompt=secret", env=RDNA)
    assert [found["program"] for found in runs_of(minimal)] == [name]
    (file,) = (minimal.folder / "home" / "runs").iterdir()
    assert "secret" not in file.read_text()
    assert str(minimal.folder) not in file.read_text()


@pytest.mark.parametrize("parent", ["import torch", ""], ids=["with torch", "without"])
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_come_under_their_program_and_two_runs_stay_apart(minimal, parent, method):
    program = f"""
        import multiprocessing
        {parent}

        def work():
            {USES_THE_GPU}

        if __name__ == "__main__":
            for _ in range(2):
                worker = multiprocessing.get_context({method!r}).Process(target=work)
                worker.start()
                worker.join()
            say(0)
    """
    run(minimal, program)
    run(minimal, program)
    seen = [(found["program"], found["processes"], found["ended"]) for found in runs_of(minimal)]
    assert seen == [("program.py", 2, True)] * 2


def test_a_worker_that_is_told_of_its_program_late_joins_it(minimal):
    """As under Ray, whose workers are not the program's children."""
    driver = """
        import os, vllm.ray.ray_env as host
        import torch; torch.cuda.init()
        say({name: os.getenv(name, "") for name in host.get_env_vars_to_copy()})
    """
    sent = run(minimal, driver)
    worker = f"import os, torch; os.environ.update({sent}); torch.cuda.init()"
    minimal.start("-c", worker, env=RDNA)
    assert [(run["program"], run["processes"]) for run in runs_of(minimal)] == [("program.py", 2)]


def test_only_the_last_runs_are_kept_and_nobody_elses_files_are_removed(minimal):
    run(minimal, f"{USES_THE_GPU}; say(0)")
    where = minimal.folder / "home" / "runs"
    (first,) = where.iterdir()
    names = [f"{number:016x}-00000000.json" for number in range(folder.MAX_RUNS + 5)]
    names += [f"{0:016x}-{number:08x}.json" for number in range(1, folder.MAX_PROCESSES + 5)]
    for number, name in enumerate([*names, "notes.txt"]):
        (where / name).write_bytes(first.read_bytes())
        os.utime(where / name, (2**32 + number,) * 2)  # From a clock that was far ahead.
    minimal.start("-c", USES_THE_GPU, env=RDNA)
    kept = runs_of(minimal)
    assert (len(kept), kept[0]["program"]) == (folder.MAX_RUNS, "python")
    assert len(list(where.glob("*.json"))) == folder.MAX_RUNS - 1 + folder.MAX_PROCESSES
    assert (where / "notes.txt").exists()
    assert not first.exists()
    assert (where / names[0]).exists(), "the oldest file of that run is its main process's"


@pytest.mark.parametrize("blocked", ["home", "home/runs"])
def test_a_record_that_cannot_be_written_changes_nothing_and_status_says_why(minimal, blocked):
    minimal.write({blocked: "a file"})
    program = f"import rocm_boost; {USES_THE_GPU}; say(rocm_boost.status()['record']['error'])"
    assert f"{blocked} is not a writable folder" in run(minimal, program)


def test_a_disk_that_hangs_holds_up_neither_the_program_nor_its_exit(minimal):
    program = f"""
        import threading
        from rocm_boost.runs import folder, writer
        writer._EXIT_SECONDS = 0.1
        folder.write = lambda *_: threading.Event().wait()
        {USES_THE_GPU}
        say("done")
    """
    assert run(minimal, program) == "done"


def test_a_fault_of_ours_gives_one_warning(minimal):
    program = f"from rocm_boost.runs import snapshot; snapshot.take = None; {USES_THE_GPU}; say(0)"
    minimal.run(program, env=RDNA, warnings=1)
    assert "failed to record this run (TypeError" in minimal.stderr


def test_a_gpu_that_starts_as_python_exits(minimal_on_any_python):
    program = "import atexit, torch; atexit.register(torch.cuda.init); say(0)"
    assert run(minimal_on_any_python, program) == 0


def test_our_own_commands_are_not_programs(minimal):
    minimal.write({"rocm-boost": USES_THE_GPU})
    minimal.start("rocm-boost", env=RDNA)
    assert runs_of(minimal) == []


SERVER = """
import sys, torch
query = torch.randn(1, 1, 8, 512, dtype=torch.bfloat16, device="cpu")
for request in sys.stdin:
    for _ in range(100):
        torch.nn.functional.scaled_dot_product_attention(query, query, query)
    print("served", flush=True)
"""


def test_a_server_that_is_killed_leaves_its_record(tmp_path):
    variables = rig.environment(env={"ROCM_BOOST_ARCH": "gfx1151", "ROCM_BOOST_HOME": tmp_path})

    def repaired():
        files = (tmp_path / "runs").glob("*.json")
        return sum(p["calls"] for file in files for p in json.loads(file.read_text())["patches"])

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SERVER], env=variables, **pipes) as server:
        try:
            for total in (100, 200):  # The second request comes after a rest.
                print(file=server.stdin, flush=True)
                assert server.stdout.readline() == "served\n"
                deadline = time.monotonic() + 30
                while repaired() < total and time.monotonic() < deadline:
                    time.sleep(0.05)
        finally:
            server.send_signal(signal.SIGKILL)
    (found,) = recorded_runs(tmp_path)
    taken = [(p["name"], p["kind"], p["calls"]) for p in found["patches"] if p["calls"]]
    assert (taken, found["ended"]) == ([("wide-heads", "repair", 200)], False)
