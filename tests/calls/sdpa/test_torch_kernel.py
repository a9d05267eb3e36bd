"""The site `torch.sdpa`: it serves a program's own calls, and the program sees no other change."""

import contextlib
import functools
import io
import threading
from unittest import mock

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.flop_counter import FlopCounterMode

import rocm_boost
from rocm_boost.calls import context
from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.state import process
from tests import rig
from tests.rig import sdpa_callers as hosts
from tests.rig.attention import (
    Graphs,
    assert_close,
    assert_same_gradients,
    compiled,
    gradients,
    kernel_that_does_not_launch,
    no_fused_kernel,
    reference,
    rows,
    tensors,
)
from tests.rig.boost import boosted, no_limits
from tests.rig.installation import site
from tests.rig.rocm_torch import rocm_torch

pytestmark = pytest.mark.filterwarnings(
    r"ignore:`torch\.jit\.\w+` is deprecated", "ignore:The PyTorch API of nested tensors"
)

SITE, OP = "torch.sdpa", "aten::scaled_dot_product_attention"
SMALL = f"{no_limits('chunking', 'kv-layout')},chunking.rows=8"
EVERY_BACKEND = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
MODES = pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])


def own(query, key, value):
    return torch.nn.functional.scaled_dot_product_attention(query, key, value)


def calls(patch):
    return process.tally(patch, SITE).calls


def is_installed():
    return torch._C._dispatch_has_kernel_for_dispatch_key(OP, "BackendSelect")


def on_the_cpu(inputs):
    return [tensor.detach().cpu() for tensor in inputs]


# What it serves.


@MODES
@pytest.mark.parametrize(("patch", "head_dim"), [("vision-attention", 72), ("wide-heads", 512)])
def test_a_repair(patch, head_dim, mode, faulty):
    inputs = tensors(head_dim)
    with mode():
        assert own(*inputs).isnan().all()
        with rocm_torch("gfx1151"), boosted() as boost:
            assert_close(own(*inputs), reference(*inputs))
            assert site(rocm_boost.status(), patch, SITE)["calls"] == 1
        assert own(*inputs).isnan().all()
    assert boost.warnings == []


def test_a_repair_in_training_and_under_checkpointing(faulty):
    inputs = tensors(72, grad=True)
    checkpointed = functools.partial(torch.utils.checkpoint.checkpoint, own, use_reentrant=False)
    with boosted(arch="gfx1151"):
        for call in (own, checkpointed):
            assert_same_gradients(call(*inputs), reference(*inputs), inputs)
        found = torch.func.grad(lambda query: own(query, *inputs[1:]).sum())(inputs[0].detach())
    assert_close(found, torch.autograd.grad(reference(*inputs).sum(), inputs[0])[0])


def test_a_repair_goes_by_autocasts_dtype(faulty):
    inputs = [tensor.float() for tensor in tensors(72)]
    with boosted(arch="gfx1151"), torch.autocast("cpu", torch.bfloat16):
        output = own(*inputs)
    assert (output.dtype, calls("vision-attention")) == (torch.bfloat16, 1)
    assert_close(output, reference(*inputs))


@MODES
@pytest.mark.slow
def test_the_fallback(mode):
    short, long = tensors(16), tensors(16, queries=1500)
    with mode(), rocm_torch("gfx1201"), kernel_that_does_not_launch(), boosted():
        assert_close(own(*short), reference(*short))
        assert calls("attention-fallback") == 1
    with mode(), rocm_torch("gfx1030") as machine, no_fused_kernel(machine), boosted():
        machine.free_bytes = 48 * 2**20
        assert_close(own(*long), reference(*long))
        assert calls("attention-fallback") == 1


@MODES
@pytest.mark.parametrize("patch", ["attention-kernel", "chunking", "kv-layout"])
def test_a_speed_up(patch, mode, device):
    inputs = tensors(32, batch=1, device=device)
    with mode(), boosted(enable=patch, set=SMALL) as boost:
        output = own(*inputs)
    assert (calls(patch), process.calls(patch), boost.warnings) == (1, 1, [])
    assert_close(output.cpu(), reference(*on_the_cpu(inputs)))
    assert output.stride() == own(*inputs).stride()


def test_a_trial_and_its_stored_result(scripted):
    scripted.seconds["chunking"] = 5e-3
    inputs = [tensor.transpose(1, 2) for tensor in scripted.inputs()]
    for expected in ({"stock", "kernel", "chunking", "kv-layout"}, {"chunking"}):
        scripted.ran = []
        with boosted():
            assert_close(own(*inputs), reference(*inputs))
            assert (set(scripted.ran), calls("chunking")) == (expected, 1)
            assert [result.key.site for result in scripted.stored()] == [SITE]


@pytest.mark.parametrize("training", [True, False])
def test_multihead_attention(training, faulty):
    torch.manual_seed(0)
    layer = torch.nn.MultiheadAttention(144, 2).bfloat16().train(training)
    x = torch.randn(9, 2, 144).bfloat16()
    assert layer(x, x, x, need_weights=False)[0].isnan().all()
    with boosted(arch="gfx1151"):
        output = layer(x, x, x, need_weights=False)[0]
    assert calls("vision-attention") == 1
    assert_close(output, layer.double()(*[x.double()] * 3)[0], slack=2)


def test_scripted_code_is_repaired_and_can_be_saved(faulty):
    inputs = tensors(72)
    with boosted(arch="gfx1151") as boost:
        scripted = torch.jit.script(own)
        assert_close(scripted(*inputs), reference(*inputs))
        torch.jit.save(scripted, io.BytesIO())
    assert (calls("vision-attention"), boost.warnings) == (1, [])


def test_a_programs_wrapper_sees_one_call_and_its_inner_call_is_repaired(faulty):
    inputs = tensors(72)
    spy = mock.Mock(wraps=functional.scaled_dot_product_attention)
    with boosted(arch="gfx1151"), mock.patch.object(functional, OP.partition("::")[2], spy):
        assert_close(own(*inputs), reference(*inputs))
    assert (spy.call_count, calls("vision-attention")) == (1, 1)


def test_it_takes_over_from_a_hosts_site_that_is_switched_off(faulty):
    inputs = tensors(72)
    with boosted(arch="gfx1151", disable="diffusers.dispatch"):
        assert_close(hosts.dispatcher(*inputs), reference(*inputs))
        found = site(rocm_boost.status(), "vision-attention", "diffusers.dispatch")
    assert (found["state"], found["calls"], calls("vision-attention")) == ("disabled", 0, 1)


# Where it is installed.


@pytest.mark.parametrize(
    ("card", "variables", "expected"),
    [
        ("gfx1151", {}, True),
        ("gfx1151", {"disable": SITE}, False),
        ("gfx1151", {"disable": "all"}, False),
        ("gfx1030", {}, True),
        ("gfx1030", {"disable": "attention-fallback"}, False),
        ("gfx1030", {"disable": "attention-fallback", "tuning": "1"}, True),
        ("gfx1101", {"disable": "attention-fallback,wide-heads"}, True),
        ("gfx1101", {"disable": "attention-fallback,wide-heads,trial"}, False),
        ("NVIDIA H100", {}, False),
    ],
    ids=str,
)
def test_it_is_installed_as_the_gpu_starts_if_a_patch_could_apply(card, variables, expected):
    before = torch._C._dispatch_dump(OP)
    with rocm_torch(card, started=False) as machine, boosted(**variables):
        assert (is_installed(), machine.started) == (False, False)
        machine.start()
        assert is_installed() == expected
    assert torch._C._dispatch_dump(OP) == before


def test_a_stored_win_installs_it_on_a_card_without_trials(scripted):
    scripted.machine.cards, scripted.seconds["chunking"] = ["gfx942"], 5e-3
    with boosted(tuning="1"):
        own(*(tensor.transpose(1, 2) for tensor in scripted.inputs()))
    with boosted(disable="attention-fallback"):
        assert is_installed()


def test_its_kill_switch_leaves_the_hosts_sites_on(faulty):
    inputs = tensors(72)
    with boosted(arch="gfx1151", disable=SITE):
        assert own(*inputs).isnan().all()
        assert_close(hosts.direct(*inputs), reference(*inputs))
        assert site(rocm_boost.status(), "vision-attention", SITE)["state"] == "disabled"


@MODES
@pytest.mark.parametrize("first", ["theirs", "ours"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_programs_own_kernel_is_its_choice(first, mode):
    inputs = tensors(72)
    with contextlib.ExitStack() as stack:
        steps = [
            lambda: stack.enter_context(torch.library._scoped_library("aten", "IMPL")).impl(
                OP, lambda query, *_, **__: query + 1, "CPU"
            ),
            lambda: stack.enter_context(boosted(arch="gfx1151")) and own(*inputs),
        ]
        for step in steps if first == "theirs" else reversed(steps):
            step()
        with mode():
            assert torch.equal(own(*inputs), inputs[0] + 1)


# A call is decided once.


@MODES
@pytest.mark.parametrize("call", [hosts.dispatcher, hosts.direct, hosts.transformers])
@pytest.mark.parametrize("around", [contextlib.nullcontext, torch.profiler.profile])
@pytest.mark.parametrize("enable", [None, "chunking"], ids=["declined", "taken"])
def test_a_hosts_call_is_not_decided_again(enable, around, call, mode):
    inputs, sites, plan_for = tensors(32), [], Dispatcher.plan_for

    def spy(dispatcher, *args):
        sites.append(dispatcher.site.name)
        return plan_for(dispatcher, *args)

    with (
        mock.patch.object(Dispatcher, "plan_for", spy),
        boosted(arch="gfx1100", enable=enable, set=SMALL),
        mode(),
        around(),
    ):
        assert is_installed()
        assert_close(call(*inputs), reference(*inputs))
    assert len(sites) == 1
    assert sites != [SITE]


@pytest.mark.parametrize("call", [own, hosts.transformers])
@pytest.mark.parametrize("queries", [1, 4])
def test_the_steps_of_a_generation_share_their_decisions(queries, call):
    decide = mock.patch.object(Dispatcher, "_decide", autospec=True, side_effect=Dispatcher._decide)
    with rocm_torch("gfx1151"), boosted(), decide as spy:
        for length in range(16, 64):
            inputs = tensors(32, queries=queries, keys=length)
            assert_close(call(*inputs), reference(*inputs))
    assert spy.call_count == 2


@pytest.mark.parametrize("queries", [1, 100])
@pytest.mark.parametrize(("call", "name"), [(own, SITE), (hosts.direct, "diffusers.direct")])
def test_after_one_small_call_its_sizes_alone_decline_the_next(call, name, queries):
    query, key, value = tensors(32, queries=queries, keys=100)
    with rocm_torch("gfx1151"), boosted():
        call(query, key, value)
        assert context.outline(query, key) in process.dispatchers[name].declined


def test_a_decode_step_is_still_repaired(faulty):
    with rocm_torch("gfx1151"), boosted():
        for length in (20, 21):
            own(*tensors(32, queries=1, keys=length))
            assert own(*tensors(72, queries=1, keys=length)).isfinite().all()


def test_a_decode_step_is_still_rescued():
    with rocm_torch("gfx1030") as machine, no_fused_kernel(machine), boosted():
        machine.free_bytes = 16 * 2**20
        for length in (2**14, 2**15 - 1):  # One fits for certain, and the other does not.
            own(*tensors(2, queries=1, keys=length, batch=1, heads=80))
        assert calls("attention-fallback") == 1


def test_a_decided_call_in_one_thread_does_not_hide_another_threads(faulty):
    inputs, outputs = tensors(72), []

    class StartsAThread(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is functional.scaled_dot_product_attention:
                thread = threading.Thread(target=lambda: outputs.append(own(*inputs)))
                thread.start()
                thread.join()
            return func(*args, **(kwargs or {}))

    with boosted(arch="gfx1151"), StartsAThread():
        hosts.direct(*tensors(32))
    assert_close(outputs[0], reference(*inputs))


def test_a_hosts_error_does_not_hide_later_calls(faulty):
    inputs = tensors(72)
    with boosted(arch="gfx1151"):
        with pytest.raises(RuntimeError):
            hosts.direct(inputs[0], inputs[1].float(), inputs[2])
        assert_close(own(*inputs), reference(*inputs))


# The program's choice of backend.


def test_a_priority_list_of_every_backend_is_no_choice(fused):
    with boosted(arch="gfx1201", set=SMALL), sdpa_kernel(EVERY_BACKEND, set_priority=True):
        own(*tensors(32))
    assert rows(fused) == [8, 8, 4]


def test_a_priority_list_leaves_our_kernel_in_the_race(scripted):
    scripted.seconds["kernel"] = 1e-3
    with boosted(), sdpa_kernel(EVERY_BACKEND, set_priority=True):
        own(*(tensor.transpose(1, 2) for tensor in scripted.inputs()))
        assert scripted.choice() == "attention-kernel"


def test_a_chosen_backend_gets_no_speed_up_but_is_repaired(faulty):
    inputs = tensors(72)
    with boosted(arch="gfx1151", set=SMALL), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        own(*tensors(32))
        assert_close(own(*inputs), reference(*inputs))
    assert rows(faulty) == [20]


# Programs see no difference.


class Attend(torch.nn.Module):
    def forward(self, query, key, value):
        return own(query, key, value)


def with_gradients(*inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    return gradients(own(*inputs), inputs)


def under_autocast(*inputs):
    with torch.autocast(inputs[0].device.type, torch.float16), sdpa_kernel(SDPBackend.MATH):
        return own(*(tensor.float() for tensor in inputs))


def with_bias(bias, *inputs):
    return functional.scaled_dot_product_attention(*inputs, bias(20, inputs[1].size(2)))


def counting_flops(*inputs):
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        return own(*inputs), counter.get_total_flops()


def profiled(call, *inputs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        output = call(*inputs)
    return output, [event.name for event in profile.events()].count(OP)


def nested(layout, query, *_):
    parts = [query[0, :, :5].transpose(0, 1), query[1].transpose(0, 1)]
    batch = torch.nested.nested_tensor(parts, layout=layout).transpose(1, 2)
    batch = batch if layout is torch.jagged else batch.contiguous()
    return own(batch, batch, batch).unbind()


def scripted_own(*inputs):
    return torch.jit.script(own)(*inputs)


def on_meta(*inputs):
    output = own(*(tensor.to("meta") for tensor in inputs))
    return output.shape, output.stride()


PROGRAMS = {
    "plain": own,
    "autocast": under_autocast,
    "upper left": functools.partial(with_bias, causal_upper_left),
    "lower right": functools.partial(with_bias, causal_lower_right),
    "flops": counting_flops,
    "profiler": functools.partial(profiled, own),
    "profiler in a host": functools.partial(profiled, hosts.direct),
    "script": scripted_own,
    "vmap": lambda *inputs: torch.vmap(own)(*(tensor[None] for tensor in inputs)),
    "strided nested": functools.partial(nested, torch.strided),
    "jagged": functools.partial(nested, torch.jagged),
    "meta": on_meta,
}


def assert_same(found, expected):
    if isinstance(expected, tuple | list):
        assert len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        assert (found.dtype, found.stride()) == (expected.dtype, expected.stride())
        assert torch.equal(found, expected)
    else:
        assert found == expected


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_declined_call_gives_the_stock_bits(name, mode, device):
    inputs = tensors(32, keys=24, device=device)
    with mode():
        expected = PROGRAMS[name](*inputs)
        with boosted(arch="gfx1151") as boost:
            assert is_installed()
            for _ in range(2):  # The second takes the shortcut.
                assert_same(PROGRAMS[name](*inputs), expected)
    assert boost.warnings == []


@pytest.mark.parametrize("patch", ["vision-attention", "attention-kernel"])
@pytest.mark.parametrize("layout", [lambda t: t, torch.Tensor.contiguous, lambda t: t[0].mT.mT])
@pytest.mark.parametrize("order", [EVERY_BACKEND[1:], EVERY_BACKEND[2:], EVERY_BACKEND[::-1]])
def test_a_taken_call_has_the_strides_of_the_stock_backend(order, layout, patch, device):
    inputs = [layout(tensor) for tensor in tensors(72, batch=1, device=device)]
    every_backend = list(dict.fromkeys([*order, *EVERY_BACKEND]))
    with sdpa_kernel(every_backend, set_priority=True):
        expected = own(*inputs)
        with boosted(enable=f"vision-attention,{patch}", set=no_limits("attention-kernel")):
            found = [own(*inputs) for _ in range(2)]
    assert calls("vision-attention") == 2
    for output in found:
        assert output.squeeze(0).stride() == expected.squeeze(0).stride()


def test_a_taken_call_is_laid_out_as_by_the_efficient_backend():
    inputs = [tensor.contiguous() for tensor in tensors(72)]
    with (
        mock.patch.object(torch, "_fused_sdp_choice", return_value=SDPBackend.EFFICIENT_ATTENTION),
        boosted(arch="gfx1151"),
    ):
        output = own(*inputs)
    assert output.transpose(1, 2).is_contiguous()
    assert_close(output, reference(*inputs))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_hosts_first_call_warns_through_python(capfd):
    query, key, value = tensors(32)
    with (
        boosted(arch="gfx1100"),
        sdpa_kernel(SDPBackend.FLASH_ATTENTION),
        pytest.raises(RuntimeError),
    ):
        hosts.direct(query, key, value[..., :16])
    assert capfd.readouterr().err == ""


@pytest.mark.slow
def test_a_destructor_may_call_it_as_the_interpreter_exits():
    program = """
        import os, torch

        assert torch._C._dispatch_has_kernel_for_dispatch_key(
            "aten::scaled_dot_product_attention", "BackendSelect"
        )

        class Late:
            def __del__(self, sdpa=torch._C._nn.scaled_dot_product_attention, write=os.write):
                write(1, b"%d" % sdpa(self.ones, self.ones, self.ones).sum().item())

        late = Late()
        late.ones = torch.ones(1, 1, 2, 4)
        os.late = late  # The modules that were imported first are emptied last.
    """
    assert rig.run(program, env={"ROCM_BOOST_ARCH": "gfx1151"}).stdout == "8"


@pytest.mark.slow
def test_a_thread_that_outlives_the_main_one_is_rescued():
    program = """
        import threading, torch, rocm_boost
        from tests.rig.attention import kernel_that_does_not_launch

        def work():
            threading.main_thread().join()
            ones = torch.ones(1, 1, 2, 4)
            with kernel_that_does_not_launch():
                print(torch.nn.functional.scaled_dot_product_attention(ones, ones, ones).sum())

        from tests.rig.rocm_torch import rocm_torch
        machine = rocm_torch("gfx1201")
        machine.__enter__()
        rocm_boost.activate()
        threading.Thread(target=work).start()
    """
    assert rig.run(program, cwd=rig.ROOT).stdout == "tensor(8.)\n"


def test_no_speed_up_touches_training(device):
    inputs = tensors(32, device=device)
    with sdpa_kernel(EVERY_BACKEND[::-1], set_priority=True):  # Its backward is deterministic.
        expected = with_gradients(*inputs)
        with boosted(enable="attention-kernel,chunking,kv-layout", set=SMALL):
            assert_same(with_gradients(*inputs), expected)


def test_a_flop_counter_counts_a_chunked_call_once(device):
    def count():
        with FlopCounterMode(display=False, custom_mapping=cpu_kernel) as counter:
            own(*tensors(32, device=device))
        return counter.get_total_flops()

    name = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    cpu_kernel = {name: lambda query, key, *_, **__: 4 * query.numel() * key[2]}
    expected = count()
    with boosted(enable="attention-kernel,chunking", set=SMALL):
        assert count() == expected > 0
    assert (calls("attention-kernel"), calls("chunking")) == (0, 1)


def test_errors_are_torchs_own(device):
    query, key, value = tensors(72, device=device)
    with pytest.raises(RuntimeError) as stock:
        own(query, key.float(), value)
    with boosted(arch="gfx1151") as boost, pytest.raises(RuntimeError) as raised:
        own(query, key.float(), value)
    assert (str(raised.value), raised.value.__context__) == (str(stock.value), None)
    assert boost.warnings == []


def aten_graph(*inputs):
    """What Inductor would be given, and would cache."""
    graphs = []
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph.code) or graph)
    torch._dynamo.reset()
    return compiled(own, backend=backend)(*inputs), graphs


def exported(*inputs, strict=False):
    program = torch.export.export(Attend(), inputs, strict=strict)
    lowered = program.run_decompositions()
    return program.graph_module.code, lowered.graph_module.code, lowered.module()(*inputs)


def traced(*inputs):
    graph = torch.jit.trace(own, inputs, check_trace=False).graph
    return [node.kind() for node in graph.nodes()]


def transformed(query, *_):
    """Its tensors look plain, and have symbolic sizes."""
    torch._dynamo.reset()
    gradient = torch.func.grad(lambda x: own(x, x, x).sum())
    with torch.inference_mode(False), sdpa_kernel(SDPBackend.MATH):
        return torch.compile(gradient, backend="aot_eager", dynamic=True)(query.clone())


TRACERS = {
    "compile": aten_graph,
    "export": exported,
    "strict export": functools.partial(exported, strict=True),
    "make_fx": lambda *inputs: torch.fx.experimental.proxy_tensor.make_fx(own)(*inputs).code,
    "jit.trace": traced,
    "compiled torch.func": transformed,
}


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", TRACERS)
@pytest.mark.slow
def test_a_graph_is_as_without_us_even_where_an_eager_call_is_repaired(name, mode, device):
    inputs = tensors(72, device=device)
    with mode():
        with boosted(arch="gfx1151", disable="trial") as boost:
            found = TRACERS[name](*inputs)
        assert_same(found, TRACERS[name](*inputs))  # Afterwards, so that an undo is tested too.
    assert boost.warnings == []


@pytest.mark.slow
def test_dynamo_does_not_compile_our_kernel_between_two_graphs(faulty):
    inputs, graphs = tensors(72), Graphs()

    @torch.compiler.disable(recursive=False)  # Like torch's own frames, which Dynamo skips.
    def uncompiled(*inputs):
        return functional.scaled_dot_product_attention(*inputs)

    call = compiled(lambda q, k, v: uncompiled(q.neg(), k, v), backend=graphs, fullgraph=False)
    with boosted(arch="gfx1151") as boost:
        output = call(*inputs)
    assert (graphs, calls("vision-attention"), boost.warnings) == ([["neg"]], 1, [])
    assert_close(output, reference(-inputs[0], *inputs[1:]))
