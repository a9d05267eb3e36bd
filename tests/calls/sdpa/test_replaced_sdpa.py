"""A program or a later host that changes how SDPA is called gets what it would without us."""

import functools
import gc
import weakref
from types import FunctionType

import pytest
import torch
from diffusers.models import attention_dispatch, attention_processor
from torch.nn import functional

import rocm_boost
from tests.rig import sdpa_callers as hosts
from tests.rig.attention import assert_close, compiled, reference, tensors
from tests.rig.boost import boosted
from tests.rig.installation import site
from tests.rig.rocm_torch import rocm_torch

SDPA = functional.scaled_dot_product_attention
CALLERS = [hosts.dispatcher, hosts.direct, hosts.transformers]
NATIVE = attention_dispatch.AttentionBackendName.NATIVE
BACKENDS = attention_dispatch._AttentionBackendRegistry._backends


@pytest.fixture(autouse=True)
def torchs_own_comes_back():
    yield
    functional.scaled_dot_product_attention = SDPA


def star_imported():
    names = {}
    exec("from diffusers.models.attention_processor import *", names)
    return names["F"]


def own_code(*inputs):
    return torch.nn.functional.scaled_dot_product_attention(*inputs)


@pytest.mark.parametrize("call", [*CALLERS, own_code])
@pytest.mark.parametrize("head_dim", [32, 72], ids=["stock", "repaired"])
def test_a_hook_set_through_a_star_import_runs_everywhere_and_can_call_the_original(call, head_dim):
    inputs, seen = tensors(head_dim), []
    with boosted(arch="gfx1151") as boost:
        F = star_imported()
        original = F.scaled_dot_product_attention

        @functools.wraps(original)
        def hook(*args, **kwargs):
            seen.append(1)
            return 2 * original(*args, **kwargs)

        F.scaled_dot_product_attention = hook
        assert functional.scaled_dot_product_attention is hook
        assert F.scaled_dot_product_attention is hook  # Or a careful program would add it twice.
        assert_close(call(*inputs), 2 * reference(*inputs))
        F.scaled_dot_product_attention = original
        assert functional.scaled_dot_product_attention is SDPA
        assert_close(call(*inputs), reference(*inputs))
    assert (seen, boost.warnings) == ([1], [])


def test_an_original_saved_from_a_host_and_put_back_in_torch_does_not_stay_there():
    inputs = tensors(32)
    with boosted(arch="gfx1151"):
        functional.scaled_dot_product_attention = star_imported().scaled_dot_product_attention
        assert_close(own_code(*inputs), reference(*inputs))
        assert functional.scaled_dot_product_attention is SDPA


def test_any_other_name_set_through_a_hosts_module_reaches_torch():
    with boosted(arch="gfx1151"):
        star_imported().later = 1
        assert functional.later == 1
        del attention_processor.F.later
        assert not hasattr(functional, "later")


@pytest.mark.parametrize("call", CALLERS)
@pytest.mark.parametrize("head_dim", [32, 72], ids=["stock", "repaired"])
@pytest.mark.slow
def test_a_closure_for_each_request_is_freed_with_its_tensors(call, head_dim):
    def request():
        gain = torch.tensor(2.0)
        functional.scaled_dot_product_attention = lambda *a, **k: gain * SDPA(*a, **k)
        inputs = tensors(head_dim)
        assert_close(call(*inputs), 2 * reference(*inputs))
        functional.scaled_dot_product_attention = SDPA
        return weakref.ref(gain)

    with rocm_torch("gfx1151"), boosted():
        gains = [request() for _ in range(3)]
        gc.collect()
        assert [gain() for gain in gains] == [None] * 3


def reshapes_3d_masks(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
):
    """A later `_native_attention`, for which a 3-D mask has a row for each batch entry."""
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    output = torch.nn.functional.scaled_dot_product_attention(query, key, value, attn_mask[:, None])
    return output.transpose(1, 2)


def calls_a_helper(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
):
    return reshapes_3d_masks(query, key, value, attn_mask)


@pytest.fixture
def later_diffusers(monkeypatch):
    registry = attention_dispatch._AttentionBackendRegistry
    monkeypatch.setitem(
        registry._supported_arg_names, NATIVE, {"query", "key", "value", "attn_mask"}
    )
    monkeypatch.setattr(attention_dispatch, "reshapes_3d_masks", reshapes_3d_masks, raising=False)

    def define(function):
        own = FunctionType(function.__code__, vars(attention_dispatch), None, function.__defaults__)
        monkeypatch.setitem(BACKENDS, NATIVE, own)

    return define


# As many heads as batch entries, so that a mask that is read the wrong way raises nothing.
MASK = torch.rand(2, 20, 20, generator=torch.Generator().manual_seed(0)) < 0.6


@pytest.mark.parametrize("prepare", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_a_later_diffusers_own_code_runs_around_the_repair(prepare, later_diffusers, faulty):
    later_diffusers(reshapes_3d_masks)
    inputs = tensors(72)
    with boosted(arch="gfx1151") as boost:
        output = prepare(hosts.dispatcher)(*inputs, attn_mask=MASK)
    assert boost.calls("vision-attention") == 1
    assert_close(output, reference(*inputs, MASK[:, None]))


def test_a_later_diffusers_that_leaves_sdpa_to_a_helper_is_unsupported(later_diffusers):
    later_diffusers(calls_a_helper)
    inputs = tensors(72)
    with boosted(arch="gfx1151") as boost:
        assert_close(hosts.dispatcher(*inputs, attn_mask=MASK), reference(*inputs, MASK[:, None]))
        found = site(rocm_boost.status(), "vision-attention", "diffusers.dispatch")
    assert found["state"] == "unsupported"
    assert "no longer calls torch's SDPA" in found["reason"]
    assert ["may be wrong" in warning for warning in boost.warnings] == [True]
