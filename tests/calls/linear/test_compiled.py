"""SGLang's linear layers under `torch.compile`."""

from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from rocm_boost.tuning import trial
from tests.rig.boost import boosted
from tests.rig.linear_layer import Linear
from tests.rig.rocm_torch import rocm_torch

pytestmark = pytest.mark.usefixtures("no_aiter_yet")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compile_whole(layer, backend="aot_eager"):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(layer, fullgraph=True, dynamic=True, backend=counter), counter


def has_our_op(counter):
    return any("rocm_boost" in graph.code for graph in counter.graphs)


@pytest.mark.parametrize("bias", [True, False])
def test_the_patch_runs_with_no_recompilation_for_each_m(host, aiter, bias):
    layer = Linear(host, bias=bias)
    compiled, counter = compile_whole(layer)
    with boosted(arch="gfx1250") as boost:
        for rows in (5, 70, 300):
            layer.check(layer.input(2, rows), compiled)
        assert [call["m"] for call in aiter.calls] == [10, 140, 600]
        assert (counter.frame_count, boost.calls("gemm"), boost.warnings) == (1, 3, [])


def test_core_our_gemm_runs_in_compiled_code(host, device):
    layer = Linear(host, device)
    compiled, counter = compile_whole(layer, "inductor" if device == "cuda" else "aot_eager")
    with boosted(arch="gfx1201", enable="gemm") as boost:
        for rows in (35, 70):
            layer.check(layer.input(rows), compiled)
        assert (counter.frame_count, boost.calls("gemm"), boost.warnings) == (1, 2, [])


@pytest.mark.gpu
def test_core_our_gemm_replays_in_a_captured_graph(host, device):
    layer = Linear(host, device)
    x, graph = layer.input(35), torch.cuda.CUDAGraph()
    with boosted(arch="gfx1201", enable="gemm") as boost:
        layer.check(x)
        with torch.cuda.graph(graph):
            output = layer(x)
        assert boost.calls("gemm") == 2
    x.copy_(layer.input(35))
    graph.replay()
    layer.check(x, lambda _: output)


@pytest.mark.parametrize("cause", ["no rule", "float32", "gradients", "autocast", "strided"])
def test_a_declined_call_leaves_the_graph_as_it_was(host, aiter, cause):
    layer = Linear(host, dtype=torch.float32 if cause == "float32" else torch.bfloat16)
    x = layer.random(40, 5).T if cause == "strided" else layer.input(5)
    compiled, counter = compile_whole(layer.requires_grad_(cause == "gradients"), "eager")
    autocast = torch.autocast("cpu", torch.float16, enabled=cause == "autocast")
    with boosted(arch="gfx1201" if cause == "no rule" else "gfx1250"), autocast:
        assert torch.equal(compiled(x), layer(x))
    assert (counter.frame_count, has_our_op(counter), aiter.is_imported) == (1, False, False)


def test_a_graph_that_holds_our_op_obeys_a_failure_and_the_kill_switch(host, aiter, monkeypatch):
    layer = Linear(host)
    compiled, counter = compile_whole(layer)
    with boosted(arch="gfx1250") as boost:
        layer.check(layer.input(5), compiled)
        assert has_our_op(counter)
        monkeypatch.setenv("RIG_AITER_FAIL", "call")
        for _ in range(2):
            layer.check(layer.input(5), compiled)
        assert (len(aiter.calls), len(boost.warnings)) == (2, 1)
    with boosted(arch="gfx1250", disable="gemm"):
        layer.check(layer.input(5), compiled)
    assert len(aiter.calls) == 2


def test_a_layer_of_fixed_size_gets_its_trial_while_it_is_traced(host, monkeypatch):
    monkeypatch.setattr("rocm_boost.tuning.sizes.MIN_FLOPS", 0)
    layer = Linear(host)
    with rocm_torch("gfx1201"), boosted(), mock.patch.object(trial, "run") as run:
        x = layer.input(130)
        layer.check(x, torch.compile(layer, fullgraph=True, backend="aot_eager"))
    contest, template = run.call_args_list[0].args
    assert (contest.spec.m, template.x.shape) == (130, x.shape)
    assert run.call_args_list[0].kwargs == {"is_live": False}
