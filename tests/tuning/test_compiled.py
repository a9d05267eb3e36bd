"""Trials for programs that only ever run compiled, and the same choice as in eager code."""

from unittest import mock

import pytest
import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.rig.attention import no_fused_kernel
from tests.rig.boost import boosted, no_limits

WAYS = {"kernel": "attention-kernel", "chunking": "chunking", "kv-layout": "kv-layout"}


class Program:
    """A function that is compiled anew, as in a new process."""

    def __init__(self, scripted, function=dispatch_attention_fn, **options):
        torch.compiler.reset()
        self._scripted, self.graphs = scripted, []

        def compile_fx(graph, inputs, **_):
            self.graphs.append(graph.code)
            return aot_autograd(fw_compiler=lambda g, _: make_boxed_func(g))(graph, inputs)

        # Inductor's settings are real. Its code generation would need a C++ compiler.
        self._inductor = mock.patch("torch._inductor.compile_fx.compile_fx", compile_fx)
        self._function = torch.compile(function, fullgraph=True, **options)

    def __call__(self, inputs=None, **shape):
        inputs, self._scripted.ran = inputs or self._scripted.inputs(**shape), []
        with self._inductor:
            output = self._function(*inputs)
        self._scripted.assert_right(output, inputs)
        return output

    @property
    def has_our_op(self):
        return any("rocm_boost" in code for code in self.graphs)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_a_program_that_only_runs_compiled_gets_the_winner_that_eager_code_gets(
    scripted, way, dynamic
):
    scripted.seconds[way], state = 5e-3, torch.get_rng_state()
    with boosted() as boost:
        first = Program(scripted, dynamic=dynamic)()
        assert (scripted.choice(), boost.calls(WAYS[way]), boost.warnings) == (WAYS[way], 1, [])
    assert torch.equal(torch.get_rng_state(), state)
    with boosted():
        assert torch.equal(Program(scripted, dynamic=dynamic)(), first)
        assert scripted.ran == [way]
        assert torch.equal(scripted.call(), first)
        assert scripted.ran == [way]


@pytest.mark.parametrize("way", WAYS)
def test_an_eager_runs_winner_needs_no_second_trial(scripted, way):
    scripted.seconds[way] = 5e-3
    with boosted():
        scripted.call()
    with boosted(disable="trial"):
        Program(scripted)()
    assert scripted.ran == [way]


def test_a_graph_that_stays_stock_is_left_as_it_was(scripted):
    with boosted():
        program = Program(scripted)
        program()
    assert (scripted.choice(), program.has_our_op) == ("stock", False)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_small_call_leaves_the_graph_as_it_was(scripted, dynamic):
    with boosted():
        program = Program(scripted, dynamic=dynamic)
        program(tokens=40)
    assert (scripted.stored(), program.has_our_op) == ([], False)


def test_a_graph_for_any_length_gives_each_class_its_trial_without_recompiling(scripted):
    scripted.seconds["kernel"] = 5e-3
    scripted.pace = lambda way, queries, _: 4 if way == "kernel" and queries <= 1024 else 1
    with boosted(disable="chunking,kv-layout"):
        program = Program(scripted, dynamic=True)
        program(tokens=600)
        with torch.compiler.set_stance("fail_on_recompile"):
            program(tokens=1100)
    assert [result.choice.patch for result in scripted.stored()] == ["stock", "attention-kernel"]


def test_a_decode_step_is_kept_from_a_rule_for_long_calls(scripted):
    step = [scripted.inputs(1)[0], *scripted.inputs(100)[1:]]
    with boosted(arch="gfx1201", set="chunking.heads=0,chunking.head_dim=0"):
        program = Program(scripted, dynamic=True)
        program(step)
    assert not program.has_our_op


def test_a_graph_that_the_compiler_will_capture_is_timed_by_replay(scripted):
    scripted.seconds |= {"stock": 150e-6, "kernel": 75e-6}
    scripted.python = {"stock": 20e-6, "kernel": 170e-6}
    scripted.kernel = scripted.remembering(scripted.kernel)
    with boosted(disable="chunking,kv-layout"):
        scripted.call(tokens=100)
        program = Program(scripted, mode="reduce-overhead")
        for _ in range(2):
            program(tokens=100)
    assert scripted.ran == ["kernel"]
    assert {r.key.replayed: r.choice.patch for r in scripted.stored()} == {
        False: "stock",
        True: "attention-kernel",
    }


@pytest.mark.parametrize("disable", ["attention-kernel", "attention-kernel,attention-fallback"])
def test_the_stock_call_that_cannot_fit_does_not_come_back(scripted, disable):
    inputs = scripted.inputs(tokens=1200, heads=4)
    with no_fused_kernel(scripted.machine):
        scripted.machine.free_bytes = 40 * 2**20
        with boosted(disable=disable):
            eager = scripted.call(inputs)
            assert scripted.ran[-1] in ("chunking", "unfused")
            way = scripted.ran[-1]
        with boosted(disable=disable):
            assert torch.equal(Program(scripted)(inputs), eager)
    assert scripted.ran == [way]


def test_a_backend_that_the_compiled_code_chooses_still_holds_inside_our_op(scripted):
    def on_math(*inputs):
        with sdpa_kernel(SDPBackend.MATH):
            return dispatch_attention_fn(*inputs)

    scripted.seconds |= {"kernel": 1e-3, "chunking": 5e-3}
    flash = []
    scripted.faults["chunking"] = lambda output: (
        flash.append(torch.backends.cuda.flash_sdp_enabled()) or output
    )
    with boosted(arch="gfx1201", set=no_limits("chunking")) as boost:
        Program(scripted, on_math)()
        assert (boost.calls("chunking"), boost.calls("attention-kernel")) == (1, 0)
    assert not any(flash)


def test_tune_reaches_the_large_calls_of_a_graph_that_was_traced_small(scripted):
    scripted.seconds["kernel"] = 5e-3
    for tuning in ("1", ""):
        with boosted(tuning=tuning):
            program = Program(scripted, dynamic=True)
            program(tokens=40)
            program(tokens=600)
    assert scripted.ran == ["kernel"]
