"""Threads neither deadlock, nor patch twice, nor get a module that is not patched yet."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.contract import subjects
from tests.contract.checks import TOLERANCE
from tests.rig.boost import BY_NAME, boosted
from tests.rig.minimal_hosts import NO_TORCH_SITE


@pytest.mark.slow
def test_importing_activating_and_changing_variables_at_once(minimal_on_any_python):
    program = """
        import importlib, os, threading, rocm_boost
        from concurrent.futures import ThreadPoolExecutor
        TARGETS = {"vllm.ray.ray_env": "get_env_vars_to_copy"}
        TARGETS["vllm.utils.mem_utils"] = "memory_profiling"
        import vllm.ray, vllm.utils
        barrier = threading.Barrier(6)
        sys.setswitchinterval(1e-5)

        def work(name):
            barrier.wait()
            if name is None:
                return rocm_boost.activate() or 1
            return layers(getattr(importlib.import_module(name), TARGETS[name]))

        seen = set()
        with ThreadPoolExecutor(6) as pool:
            for turn in range(40):  # In the first, torch and the runtime are imported too.
                os.environ["ROCM_BOOST_SET"] = f"chunking.rows={turn + 1}"
                seen.update(pool.map(work, [*TARGETS, None] * 2))
                modules = {name: sys.modules.pop(name) for name in TARGETS}
                rocm_boost.deactivate()
                seen.update(1 - layers(getattr(modules[n], TARGETS[n])) for n in TARGETS)
                rocm_boost._hook._FINDER.active = True
        say(sorted(seen))
    """
    assert minimal_on_any_python.run(program) == [1]


def test_an_import_is_patched_while_another_thread_is_stuck_starting_the_runtime(minimal):
    """The other thread has read the variables, and waits for torch's GPU start-up lock."""
    program = """
        import os, threading, torch, rocm_boost
        rocm_boost.deactivate()
        waiting, lazy_call = threading.Event(), torch.cuda._lazy_call
        torch.cuda._lazy_call = lambda callback: (waiting.set(), lazy_call(callback))
        with torch.cuda.lock:
            threading.Thread(target=rocm_boost.activate).start()
            waiting.wait()
            import vllm.ray.ray_env
            say(is_patched())
    """
    assert minimal.run(program) is True


def test_a_host_that_is_imported_while_the_gpu_starts(minimal):
    """torch's start-up lock is not re-entrant, and the missed repair must still be reported."""
    minimal.write({"diffusers/__init__.py": ""})
    program = """
        import torch
        torch.cuda._lazy_call(lambda: __import__("diffusers"))
        torch.cuda.init()
        say("diffusers" in sys.modules)
    """
    assert minimal.run(program, env={"MINIMAL_CARD": "gfx1151", **NO_TORCH_SITE}, warnings=1)


def test_an_installer_that_waits_for_another_threads_import(minimal):
    """A lazy attribute of the host's imports a module that the other thread is about to finish."""
    minimal.write(
        {
            "events.py": "from threading import Event; in_body, in_installer = Event(), Event()",
            "vllm/utils/mem_utils.py": """
                import events
                events.in_body.set(), events.in_installer.wait()
                def memory_profiling(): ...
            """,
            "vllm/ray/ray_env.py": """
                import events
                def __getattr__(name):
                    if name != "get_env_vars_to_copy":
                        raise AttributeError(name)
                    events.in_installer.set()
                    import vllm.utils.mem_utils
                    return globals().setdefault(name, lambda: set())
            """,
        }
    )
    program = """
        import events, threading, torch, vllm.utils
        threading.Thread(target=__import__, args=["vllm.utils.mem_utils"]).start()
        events.in_body.wait()
        import vllm.ray.ray_env
        say([is_patched(), layers(vllm.utils.mem_utils.memory_profiling)])
    """
    assert minimal.run(program) == [True, 1]


def test_a_fork_while_another_thread_holds_the_engines_lock(minimal):
    program = """
        import os, threading, torch, warnings
        from rocm_boost.state import process
        warnings.simplefilter("ignore", DeprecationWarning)
        held, done = threading.Event(), threading.Event()

        def hold():
            with process.lock:
                held.set(), done.wait()

        threading.Thread(target=hold).start()
        held.wait()
        if os.fork() == 0:
            import vllm.ray.ray_env
            os._exit(0 if is_patched() else 1)
        say(os.wait()[1])
        done.set()
    """
    assert minimal.run(program) == 0


def test_first_calls_at_once():
    jobs = [subjects.build(BY_NAME["chunking"].examples[0]) for _ in range(4)]
    reference, barrier = jobs[0].reference(), threading.Barrier(len(jobs))

    def first_call(job):
        barrier.wait()
        return subjects.error_of(job.run(), reference)

    variables = {"arch": subjects.ARCH, "enable": "chunking", "set": subjects.NO_LIMITS}
    with boosted(**variables, log="info") as boost, ThreadPoolExecutor(len(jobs)) as pool:
        assert max(pool.map(first_call, jobs)) < TOLERANCE
        assert boost.calls("chunking") == len(jobs)
    assert sum("took effect" in record.getMessage() for record in boost.records) == 1
