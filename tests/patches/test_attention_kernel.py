"""attention-kernel, as the shared route serves it."""

import functools
import sys
from unittest import mock

import numpy as np
import pytest
import torch

from tests.rig import sdpa_callers as hosts
from tests.rig.attention import Graphs, assert_close, compiled, reference, tensors
from tests.rig.boost import boosted, no_limits
from tests.rig.rocm_torch import rocm_torch

KERNEL = "attention-kernel"


@pytest.fixture
def make(device):
    return lambda head_dim=32, **shape: tensors(head_dim, batch=1, device=device, **shape)


def assert_right(output, inputs, **options):
    assert_close(output.cpu(), reference(*(tensor.cpu() for tensor in inputs), **options))


def breaking_the_kernel():
    return mock.patch("rocm_boost.ops.attention.attention", side_effect=RuntimeError("no compiler"))


@pytest.mark.parametrize("call", [hosts.dispatcher, hosts.direct, hosts.transformers])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"keys": 33}, {"scale": 0.3}),
        ({"heads": 4, "kv_heads": 2}, {"enable_gqa": True, "is_causal": True}),
        ({"keys": 11}, {"is_causal": True}),
    ],
    ids=["more keys, scaled", "grouped, causal", "causal, fewer keys"],
)
def test_matches_float64_in_the_stock_layout(call, shape, options, make, fused):
    inputs = make(**shape)
    with boosted(enable=KERNEL) as boost:
        output = call(*inputs, **options)
    assert (boost.calls(KERNEL), boost.warnings, fused) == (1, [], [])
    assert_right(output, inputs, **options)
    assert output.transpose(1, 2).is_contiguous()


def test_the_same_shape_follows_each_calls_own_flags(make):
    inputs = make()
    with boosted(enable=KERNEL) as boost:
        for options in ({}, {"is_causal": True}, {"scale": 0.5}, {}):
            assert_right(hosts.direct(*inputs, **options), inputs, **options)
    assert boost.calls(KERNEL) == 4


@pytest.mark.parametrize("prepare", [lambda f: f, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("number", [torch.tensor, np.float32, np.float64])
@pytest.mark.parametrize("patch", [KERNEL, "vision-attention", "chunking"])
@pytest.mark.slow
def test_a_scale_may_be_any_number_that_sdpa_takes(patch, number, prepare, make):
    inputs, scale = make(72), number(0.25)
    call = prepare if prepare is not compiled else functools.partial(compiled, fullgraph=False)
    with boosted(enable=patch, set=f"{no_limits('chunking')},chunking.rows=8") as boost:
        assert_right(call(hosts.direct)(*inputs, scale=scale), inputs, scale=0.25)
    assert boost.warnings == []
    assert (patch, prepare) == ("chunking", compiled) or boost.calls(patch) == 1


def test_what_it_cannot_do_stays_stock(make, device):
    learned = torch.zeros(20, 20, dtype=torch.bfloat16, device=device, requires_grad=True)
    with boosted(enable=KERNEL) as boost:
        assert hosts.dispatcher(*make(), attn_mask=learned).requires_grad
        hosts.dispatcher(*make(), dropout_p=0.1)
        assert hosts.dispatcher(*make(grad=True)).requires_grad
        hosts.dispatcher(*make(dtype=torch.float32))
        hosts.dispatcher(*make(8))
        hosts.dispatcher(*make(264))
        assert compiled(hosts.direct)(*make(grad=True)).requires_grad
    assert (boost.calls(KERNEL), boost.warnings) == (0, [])


def test_under_a_repair_it_takes_what_it_can_and_the_repair_the_rest(make, device, faulty):
    inputs, hidden = make(72), torch.ones(20, 20, dtype=torch.bool).tril()
    with boosted(arch="gfx1151", enable=KERNEL) as boost:
        assert_right(hosts.transformers(*inputs), inputs)
        assert_right(hosts.transformers(*inputs, hidden.to(device)), inputs, attn_mask=hidden)
        assert_right(hosts.transformers(*make(72, grad=True)), inputs)
    assert (boost.calls(KERNEL), boost.calls("vision-attention")) == (2, 3)


@pytest.mark.slow
def test_under_compile_it_is_one_custom_op_for_every_length(make):
    graphs = Graphs()
    call = compiled(hosts.direct, backend=graphs, dynamic=True)
    with boosted(enable=KERNEL) as boost:
        call(*make(), is_causal=True)
        with torch.compiler.set_stance("fail_on_recompile"):
            inputs = make(queries=37)
            assert_right(call(*inputs, is_causal=True), inputs, is_causal=True)
    assert boost.calls(KERNEL) == 2
    assert torch.ops.rocm_boost.routed_attention.default in graphs[-1]


@pytest.mark.parametrize("prepare", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_a_failing_kernel_gives_one_warning_and_the_stock_call(prepare, make):
    callers = [prepare(hosts.direct), prepare(hosts.direct), hosts.transformers]
    with boosted(enable=KERNEL) as boost, breaking_the_kernel():
        outputs = [call(*make()) for call in callers]
    assert (boost.calls(KERNEL), len(boost.warnings)) == (0, 1)
    assert all(torch.equal(output, hosts.direct(*make())) for output in outputs)


def test_a_failing_kernel_falls_back_to_the_repair_and_not_to_the_faulty_kernel(make, faulty):
    inputs = make(72)
    with boosted(arch="gfx1151", enable=KERNEL) as boost, breaking_the_kernel():
        for _ in range(2):
            assert_right(hosts.dispatcher(*inputs), inputs)
    assert (boost.calls("vision-attention"), len(boost.warnings)) == (2, 1)


def test_without_triton_the_stock_call_runs(make):
    with mock.patch.dict(sys.modules, triton=None), boosted(enable=KERNEL) as boost:
        output = hosts.dispatcher(*make())
    assert torch.equal(output, hosts.dispatcher(*make()))
    assert boost.calls(KERNEL) == 0
    assert len(boost.warnings) <= 1


@pytest.mark.parametrize("head_dim", [32, 72])
def test_its_first_use_is_never_during_graph_capture(head_dim, make, faulty):
    inputs, counts = make(head_dim), []
    with rocm_torch("gfx1151") as machine, boosted(enable=KERNEL) as boost:
        for machine.capturing in (True, False, True):
            assert_right(hosts.dispatcher(*inputs), inputs)
            counts.append(boost.calls(KERNEL))
    assert (counts, boost.warnings) == ([0, 1, 2], [])
