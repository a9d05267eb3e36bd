"""Diffusers' Ulysses attention on two ranks, of which the other is a mirror."""

from types import SimpleNamespace

import pytest
import torch
from diffusers.models import attention_dispatch
from diffusers.models._modeling_parallel import ContextParallelConfig, ParallelConfig

from tests.rig import sdpa_callers as hosts
from tests.rig.attention import assert_close, assert_same_gradients, rows, tensors
from tests.rig.boost import boosted, no_limits


@pytest.fixture
def parallel(monkeypatch):
    monkeypatch.setattr(attention_dispatch, "_all_to_all_single", lambda tensor, group: tensor)
    config = ContextParallelConfig(ulysses_degree=2)
    config._ulysses_mesh = SimpleNamespace(get_group=lambda: None)
    return {"parallel_config": ParallelConfig(context_parallel_config=config)}


def test_no_speed_up_takes_the_call(parallel, fused):
    inputs, limits = tensors(32), f"{no_limits('chunking', 'kv-layout')},chunking.rows=8"
    stock = hosts.dispatcher(*inputs, **parallel)
    with boosted(enable="chunking,kv-layout,attention-kernel", set=limits):
        assert torch.equal(hosts.dispatcher(*inputs, **parallel), stock)
    assert rows(fused) == [40, 40]


def test_a_repair_covers_the_output_and_the_gradients(parallel, faulty):
    inputs = tensors(72, grad=True)
    exact = hosts.dispatcher(*(tensor.double() for tensor in inputs), **parallel)
    assert hosts.dispatcher(*inputs, **parallel).isnan().all()
    with boosted(arch="gfx1151") as boost:
        output = hosts.dispatcher(*inputs, **parallel)
        assert_close(output, exact)
        assert_same_gradients(output, exact, inputs)
    assert (boost.calls("vision-attention"), boost.warnings) == (2, [])


def test_the_hosts_refusal_of_return_lse_passes_through():
    with boosted(arch="gfx1151") as boost, pytest.raises(ValueError, match="return_lse"):
        hosts.dispatcher(*tensors(72), attention_kwargs={"return_lse": True})
    assert boost.warnings == []
