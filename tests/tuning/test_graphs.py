"""Calls that a graph will replay: in a server's warm-up, and in a program's own capture."""

import contextlib
import importlib
import threading
from unittest import mock

import pytest
import torch

from rocm_boost.hardware import devices
from rocm_boost.tuning import conditions, locks, sizes
from tests.rig.boost import boosted

ONLY_OURS = "chunking,kv-layout"
SERVERS = {
    "vllm.graph-capture": "vllm.distributed.parallel_state",
    "sglang.graph-capture": "sglang.srt.distributed.parallel_state",
    "sglang.diffusion-capture": "sglang.multimodal_gen.runtime.distributed.group_coordinator",
}


@pytest.fixture
def launch_bound(scripted):
    """Our kernel takes half the GPU's time, and more Python than that saves."""
    scripted.seconds |= {"stock": 150e-6, "kernel": 75e-6}
    scripted.python = {"stock": 20e-6, "kernel": 170e-6}
    scripted.kernel = scripted.remembering(scripted.kernel)
    return scripted


@contextlib.contextmanager
def capturing(scripted):
    with mock.patch.object(scripted.machine, "capturing", True):
        yield


def choices(scripted):
    return {r.key.replayed: r.choice and r.choice.patch for r in scripted.stored()}


@pytest.fixture(params=SERVERS)
def server(request):
    """The server's own context for a warm-up and its capture, on a group of one."""
    module = importlib.import_module(SERVERS[request.param])

    @contextlib.contextmanager
    def graph_capture():
        group = mock.MagicMock(device_communicator=None, ca_comm=None, pynccl_comm=None)
        group.device_module = torch.cuda
        context = mock.MagicMock()
        with (
            mock.patch.object(torch.cuda, "current_stream", return_value=context.stream),
            contextlib.ExitStack() as stack,
        ):
            entered = stack.enter_context(module.GroupCoordinator.graph_capture(group, context))
            inside = stack.pop_all()
        with inside:
            assert entered is context
            yield

    graph_capture.site = request.param
    return graph_capture


@pytest.mark.slow
def test_a_servers_warm_up_is_timed_by_replay_and_its_eager_calls_are_not(server, launch_bound):
    dummy = [torch.zeros_like(tensor) for tensor in launch_bound.inputs(100)]
    for is_first_run in (True, False):
        with boosted(disable=ONLY_OURS) as boost:
            with server():
                launch_bound.call(dummy)
                assert ("stock" in launch_bound.ran) == is_first_run
                with capturing(launch_bound):
                    launch_bound.call(dummy)
                assert launch_bound.ran == ["kernel"]
            launch_bound.call(tokens=100)
            assert (boost.calls("attention-kernel"), boost.calls("graph-warm-up")) == (2, 1)
    assert choices(launch_bound) == {True: "attention-kernel", False: "stock"}
    assert not any(result.unannounced for result in launch_bound.stored())


@pytest.mark.slow
def test_a_call_too_small_for_an_eager_trial_gets_one_for_a_graph(
    server, launch_bound, monkeypatch
):
    monkeypatch.setattr(sizes, "MIN_BYTES", 2**18)
    step = [launch_bound.inputs(1)[0], *launch_bound.inputs(100)[1:]]
    with boosted(disable=ONLY_OURS):
        launch_bound.call(step)
        with server():
            launch_bound.assert_right(launch_bound.call(step), step)
    assert choices(launch_bound) == {True: "attention-kernel"}


@pytest.mark.slow
def test_the_kill_switch_leaves_a_warm_up_unannounced(server, scripted):
    for name in ("graph-warm-up", server.site):
        with boosted(disable=name), server():
            assert not conditions.is_replayed()


def test_a_warm_up_runs_nothing_on_the_programs_tensors_but_the_call_itself(scripted):
    inputs, seen, kernel = scripted.inputs(), [], scripted.kernel
    scripted.kernel = lambda *given, **_: seen.append(given[0].data_ptr()) or kernel(*given)
    scripted.seconds["kernel"] = 5e-3
    with boosted(disable=ONLY_OURS), conditions.warm_up_for_graph():
        scripted.call(inputs)
    assert seen.count(inputs[0].data_ptr()) == 1 < len(seen)


def test_a_programs_own_capture_gets_its_trial_in_the_next_runs_warm_up(launch_bound):
    for run, in_graph in enumerate([[], ["kernel"], ["kernel"]]):
        with boosted(disable=ONLY_OURS):
            graphs = len(launch_bound.graphs)
            launch_bound.call(tokens=100)
            assert (len(launch_bound.graphs) > graphs) == (run == 1)
            launch_bound.call(tokens=100)
            assert launch_bound.ran == []
            with capturing(launch_bound):
                launch_bound.call(tokens=100)
            assert [way for way in launch_bound.ran if way != "stock"] == in_graph


def test_an_eager_winner_that_only_saves_python_is_kept_out_of_a_graph(launch_bound):
    launch_bound.seconds |= {"stock": 20e-6, "kernel": 40e-6}
    launch_bound.python = {"stock": 150e-6, "kernel": 30e-6}
    with boosted(disable=ONLY_OURS):
        launch_bound.call(tokens=100)
        assert launch_bound.choice() == "attention-kernel"
        with capturing(launch_bound):
            launch_bound.call(tokens=100)
    assert launch_bound.ran == ["stock"]


def test_no_graph_is_captured_for_a_guess_outside_the_main_thread(scripted):
    with boosted(), capturing(scripted):
        scripted.call()
    with boosted():
        worker = threading.Thread(target=scripted.call)
        worker.start()
        worker.join()
    assert (choices(scripted), scripted.graphs) == ({True: None, False: "stock"}, [])


def test_before_a_capture_a_rank_waits_for_its_turn_on_the_card(scripted):
    with boosted():
        with conditions.sole_use(devices.get(0)):
            (lock,) = conditions._lock_folders()[0].glob("rocm-boost-*.lock")
        is_held, may_end = threading.Event(), threading.Event()

        def sibling():
            with locks.held(lock, 0):
                is_held.set()
                may_end.wait(60)

        threading.Thread(target=sibling).start()
        is_held.wait(60)
        scripted.call()
        assert scripted.stored() == []
        threading.Timer(0.2, may_end.set).start()
        with conditions.warm_up_for_graph():
            scripted.call()
    assert choices(scripted) == {True: "stock"}
