"""Code that we do not mean to touch behaves as before, with every attention patch on."""

import copy
import inspect
import io
import pickle
import warnings
from unittest import mock

import pytest
import torch
from diffusers.models import attention_dispatch, attention_processor
from diffusers.models.autoencoders.autoencoder_kl_wan import WanAttentionBlock
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right
from transformers.integrations import sdpa_attention

from rocm_boost.state import process
from tests.rig import sdpa_callers as hosts
from tests.rig.attention import (
    assert_close,
    assert_same_gradients,
    compiled,
    gradients,
    reference,
    tensors,
)
from tests.rig.boost import boosted, no_limits

pytestmark = pytest.mark.filterwarnings(r"ignore:`torch\.jit\.\w+` is deprecated")

SPEED_UPS = ("chunking", "kv-layout", "attention-kernel")
SDPA = functional.scaled_dot_product_attention


def everything(arch="gfx1151", **variables):
    limits = f"{no_limits(*SPEED_UPS)},chunking.rows=8"
    return boosted(arch=arch, enable=",".join(SPEED_UPS), set=limits, **variables)


def speed_ups(boost):
    return sum(map(boost.calls, SPEED_UPS))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_torchs_own_sdpa_and_causal_bias():
    inputs, seen = tensors(32, keys=27), torch.ones(20, 27, dtype=torch.bool).tril(7)
    with everything():
        assert torch.nn.functional.scaled_dot_product_attention is SDPA
        for call in (SDPA, hosts.direct, hosts.dispatcher, hosts.transformers):
            output = call(*inputs, attn_mask=causal_lower_right(20, 27))
            assert_close(output, reference(*inputs, seen))
    # `CausalBias` hands a program's own call on with a plain mask, which our kernel takes.
    taken = process.tally("attention-kernel", "torch.sdpa").calls
    assert sum(map(process.calls, SPEED_UPS)) == taken == 1


def test_a_hosts_modules_show_everything_else_of_torchs(monkeypatch):
    with everything():
        assert attention_processor.F is not functional
        assert attention_processor.F.silu is functional.silu
        assert sdpa_attention.torch.nn.Linear is torch.nn.Linear
        assert sdpa_attention.torch.__spec__ is torch.__spec__
        assert dir(attention_processor.F) == dir(functional)
        assert not hasattr(attention_processor.F, "later")
        monkeypatch.setattr(functional, "later", 1, raising=False)
        assert attention_processor.F.later == 1
    assert attention_processor.F is functional
    assert sdpa_attention.torch is torch


@pytest.mark.parametrize("owner", ["diffusers.models.attention_processor.F", "torch.nn.functional"])
def test_mock_patch_sees_the_hosts_own_arguments(owner):
    layer, x = hosts.layer(32)
    with boosted(arch="gfx1151") as boost:
        with mock.patch(f"{owner}.scaled_dot_product_attention", wraps=SDPA) as spy:
            layer(x)
        assert spy.call_args.kwargs == {"attn_mask": None, "dropout_p": 0.0, "is_causal": False}
        hosts.direct(*tensors(72))
    assert boost.calls("vision-attention") == 1
    assert functional.scaled_dot_product_attention is SDPA


def test_signatures_and_the_registry():
    registry = attention_dispatch._AttentionBackendRegistry
    native = attention_dispatch.AttentionBackendName.NATIVE

    def outside():
        return (
            inspect.signature(attention_processor.AttnProcessor2_0.__call__),
            inspect.signature(sdpa_attention.sdpa_attention_forward),
            inspect.signature(registry._backends[native]),
            registry._backends[native].__name__,
            copy.deepcopy((registry._constraints, registry._supported_arg_names)),
        )

    before, stock = outside(), registry._backends[native]
    query, key, value = tensors(72)
    with everything(), mock.patch.object(registry, "_checks_enabled", True):
        assert registry._backends[native] is not stock
        assert outside() == before
        with pytest.raises(ValueError, match="same dtype"):
            hosts.dispatcher(query, key.float(), value)
    assert registry._backends[native] is stock


def test_pickles_and_copies_hold_nothing_of_ours():
    with everything():
        layer, x = hosts.layer(72)
        output, pickled = layer(x), pickle.dumps(layer)
        assert torch.equal(copy.deepcopy(layer)(x), output)
    assert b"rocm_boost" not in pickled
    assert_close(pickle.loads(pickled)(x), output)


@pytest.mark.parametrize("call", [hosts.dispatcher, hosts.direct, hosts.transformers])
@pytest.mark.parametrize("trained", range(3))
def test_training_is_bit_for_bit_the_same(call, trained):
    inputs = tensors(32)
    inputs[trained].requires_grad_()
    (stock,) = gradients(call(*inputs), inputs[trained])
    with everything():
        assert torch.equal(gradients(call(*inputs), inputs[trained])[0], stock)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("head_dim", [32, 72])
def test_gradient_checkpointing(head_dim, reentrant, faulty):
    inputs = tensors(head_dim, grad=True)
    with everything():
        output = torch.utils.checkpoint.checkpoint(hosts.direct, *inputs, use_reentrant=reentrant)
        output.sum().backward()
    expected = torch.autograd.grad(reference(*inputs).sum(), inputs)
    for tensor, wanted in zip(inputs, expected, strict=True):
        assert_close(tensor.grad, wanted)


def test_forward_mode_gradients_are_repaired():
    query, key, value = (t.float() for t in tensors(384))
    with everything(), torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(value, key)
        tangent = torch.autograd.forward_ad.unpack_dual(hosts.direct(query, key, dual)).tangent
    assert_close(tangent, reference(query, key, key))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("prepare", [lambda f: f, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("head_dim", [32, 72])
def test_vmap(head_dim, prepare, faulty):
    inputs = [tensor[None] for tensor in tensors(head_dim)]
    with everything() as boost:
        assert_close(prepare(torch.vmap(hosts.direct))(*inputs), reference(*inputs))
    assert (speed_ups(boost), boost.warnings) == (0, [])


@pytest.mark.parametrize("prepare", [lambda f: f, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("head_dim", [32, 72])
def test_meta_tensors(head_dim, prepare):
    inputs = tensors(head_dim, device="meta")
    with everything() as boost:
        output = prepare(hosts.dispatcher)(*inputs)
    assert (output.is_meta, output.shape, output.dtype) == (True, inputs[0].shape, torch.bfloat16)
    assert (speed_ups(boost), boost.warnings) == (0, [])


def test_fx_symbolic_trace():
    with everything() as boost:
        graph = torch.fx.symbolic_trace(lambda x: hosts.direct(x, x, x)).graph
    assert [node.target for node in graph.nodes if node.op.startswith("call")] == [SDPA]
    assert boost.warnings == []


@pytest.mark.parametrize(
    ("arch", "disable", "warnings"),
    [("gfx1201", "torch.sdpa", 0), ("gfx1100", "torch.sdpa", 1), ("gfx1100", None, 0)],
)
def test_jit_script_keeps_sdpa_and_warns_where_that_loses_a_repair(arch, disable, warnings):
    block, x = WanAttentionBlock(16), torch.randn(1, 16, 1, 4, 4)
    block.norm = torch.nn.Identity()  # TorchScript cannot compile it.
    torch.jit._recursive.concrete_type_store.type_store.clear()
    with everything(arch, disable=disable) as boost:
        scripted = torch.jit.script(block)
    assert "aten::scaled_dot_product_attention" in str(scripted.inlined_graph)
    assert_close(scripted(x), block(x))
    assert ["torch.jit.script" in said for said in boost.warnings] == [True] * warnings
    torch.jit.save(scripted, io.BytesIO())


def test_jit_script_sees_through_a_hosts_torch():
    torch = None  # TorchScript reads names from the enclosing scope.

    def attend(x):
        x = torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.5)
        return torch.relu(x).to(torch.float64)

    query = tensors(32)[0].float()
    with everything("gfx1201"):
        torch = sdpa_attention.torch
        output = torch.jit.script(attend)(query)
    assert_close(output.float(), reference(query, query, query, is_causal=True, scale=0.5).relu())


@pytest.mark.parametrize("head_dim", [32, 72])
def test_jit_trace_serves_other_lengths_and_keeps_a_repair(head_dim, faulty):
    longer = tensors(head_dim, queries=600)
    with everything(), warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        traced = torch.jit.trace(
            lambda q, k, v: hosts.direct(q, k, v, is_causal=True),
            tuple(tensors(head_dim)),
            check_trace=False,
        )
    assert_close(traced(*longer), reference(*longer, is_causal=True))


class Attend(torch.nn.Module):
    def forward(self, query, key, value):
        return hosts.dispatcher(query, key, value)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("head_dim", [32, 72])
@pytest.mark.slow
def test_an_exported_program_holds_no_op_of_ours_and_keeps_a_repair(head_dim, strict, faulty):
    tokens = {2: torch.export.Dim("tokens")}
    with everything():
        program = torch.export.export(
            Attend(), tuple(tensors(head_dim)), dynamic_shapes=[tokens] * 3, strict=strict
        )
    operations = " ".join(str(node.target) for node in program.graph.nodes)
    assert "rocm_boost" not in operations
    assert "empty" not in operations
    assert ("scaled_dot_product" in operations) == (head_dim == 32)
    longer = tensors(head_dim, queries=40, grad=True)
    output, expected = program.module()(*longer), reference(*longer)
    assert_close(output, expected)
    assert_same_gradients(output, expected, longer)


@pytest.mark.slow
def test_export_keeps_perturbed_attention_guidance():
    from diffusers.hooks.layer_skip import AttentionScoreSkipFunctionMode

    class Perturbed(Attend):
        def forward(self, *inputs):
            with AttentionScoreSkipFunctionMode():
                return super().forward(*inputs)

    inputs = tuple(tensors(72))
    with everything():
        program = torch.export.export(Perturbed(), inputs, strict=False)
    assert torch.equal(program.module()(*inputs), inputs[2])
