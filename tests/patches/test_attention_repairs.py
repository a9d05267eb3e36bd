"""What the repairs promise, in eager code and compiled, with the fused kernel giving NaN."""

import math
import threading
from unittest import mock

import pytest
import torch
from diffusers.hooks.layer_skip import AttentionScoreSkipFunctionMode
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right
from torch.overrides import TorchFunctionMode

from rocm_boost import registry
from rocm_boost.calls.sdpa.spec import SdpaSpec
from rocm_boost.patches import PATCHES
from tests.rig import sdpa_callers as hosts
from tests.rig.attention import (
    assert_close,
    assert_same_gradients,
    compiled,
    error,
    gradients,
    peak_bytes,
    reference,
    tensors,
)
from tests.rig.boost import boosted
from tests.rig.rocm_torch import rocm_torch

pytestmark = pytest.mark.usefixtures("faulty")

HEAD_DIMS = {"vision-attention": 72, "wide-heads": 384}
CALLERS = [hosts.dispatcher, hosts.direct, hosts.transformers]
EITHER_WAY = pytest.mark.parametrize("prepare", [lambda f: f, compiled], ids=["eager", "compiled"])


def repairs(**variables):
    return boosted(arch="gfx1151", set="vision-attention.rows=8,wide-heads.rows=8", **variables)


def mask(*shape, additive=False):
    """Where it has a row for each query, the second hides every key."""
    generator = torch.Generator().manual_seed(2)
    seen = torch.rand(shape, generator=generator) < 0.7
    if shape[-2] > 1:
        seen[..., 1, :] = False
    bias = torch.randn(shape, generator=generator).bfloat16()
    return bias.where(seen, -math.inf) if additive else seen


CASES = {
    "plain": ({}, {}),
    "bool mask": ({}, {"attn_mask": mask(2, 1, 20, 20)}),
    "additive mask": ({}, {"attn_mask": mask(1, 2, 20, 20, additive=True)}),
    "causal, more keys": ({"keys": 27}, {"is_causal": True}),
    "causal, fewer keys": ({"keys": 11}, {"is_causal": True}),
    "grouped, scaled": ({"heads": 6, "kv_heads": 2}, {"enable_gqa": True, "scale": 0.3}),
}


@pytest.mark.parametrize(
    ("arch", "head_dim", "dtype", "patch"),
    [
        ("gfx1151", 72, torch.bfloat16, "vision-attention"),
        ("gfx1151", 72, torch.float16, "vision-attention"),
        ("gfx1151", 72, torch.float32, None),
        ("gfx1151", 80, torch.bfloat16, None),
        ("gfx1150", 72, torch.bfloat16, None),
        ("gfx1201", 72, torch.bfloat16, None),
        ("gfx1100", 512, torch.float32, "wide-heads"),
        ("gfx1103", 264, torch.float16, "wide-heads"),
        ("gfx1150", 384, torch.bfloat16, "wide-heads"),
        ("gfx1170", 512, torch.bfloat16, "wide-heads"),
        ("gfx1151", 256, torch.bfloat16, None),
        ("gfx1030", 512, torch.bfloat16, None),
        ("gfx1201", 512, torch.bfloat16, None),
        ("gfx1250", 512, torch.bfloat16, "wide-heads"),
    ],
)
def test_gates(arch, head_dim, dtype, patch, faulty):
    with rocm_torch(arch), boosted() as boost:
        hosts.direct(*tensors(head_dim, dtype=dtype))
    assert [name for name in HEAD_DIMS if boost.calls(name)] == ([patch] if patch else [])
    assert len(faulty) == (0 if patch else 1)


@pytest.mark.parametrize(
    "patch", [p for p in PATCHES if p.repair and p.implementations], ids=lambda patch: patch.name
)
def test_every_repair_is_at_every_attention_site_of_its_cards(patch):
    of_attention = {site for site in registry.SITES if site.serves is SdpaSpec}
    assert {site.host for site in of_attention} >= {
        "diffusers",
        "transformers",
        "vllm",
        "sglang",
        "torch",
    }
    assert set(registry.sites_of(patch)) == of_attention
    assert len({each.gate for each in registry.at_its_sites(patch)}) == 1


@EITHER_WAY
@pytest.mark.parametrize(("patch", "head_dim"), HEAD_DIMS.items())
@pytest.mark.slow
def test_enable_and_the_kill_switch(patch, head_dim, prepare):
    inputs, call = tensors(head_dim), prepare(hosts.dispatcher)
    with boosted(arch="gfx942", enable=patch):
        assert_close(call(*inputs), reference(*inputs))
    with repairs(disable=patch):
        assert call(*inputs).isnan().all()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("call", CALLERS)
@pytest.mark.parametrize("patch", HEAD_DIMS)
def test_output_and_gradients_match_float64(call, patch, case):
    shape, options = CASES[case]
    inputs = tensors(HEAD_DIMS[patch], grad=True, **shape)
    assert call(*inputs, **options).isnan().all()
    with repairs() as boost:
        with torch.no_grad():
            inferred = call(*inputs, **options)
        trained = call(*inputs, **options)
    assert (boost.calls(patch), boost.warnings) == (2, [])
    expected = reference(*inputs, **options)
    assert_close(inferred, expected)
    assert_close(trained, expected)
    assert_same_gradients(trained, expected, inputs)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(("case", "call"), list(zip(CASES, CALLERS * 2, strict=True)))
@pytest.mark.slow
def test_compiled_output_and_gradients_match_float64(case, call, grad):
    shape, options = CASES[case]
    inputs = tensors(72, grad=grad, **shape)
    with repairs() as boost:
        output = compiled(call)(*inputs, **options)
    assert boost.warnings == []
    expected = reference(*inputs, **options)
    assert_close(output, expected)
    if grad:
        assert_same_gradients(output, expected, inputs)


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        *((b, h, q, k) for b in (1, 2) for h in (1, 3) for q in (1, 20) for k in (1, 25)),
        *((20, 25), (1, 25), (20, 1), (3, 20, 25), (1, 1, 25)),
    ],
    ids=str,
)
@pytest.mark.slow
def test_masks_of_every_broadcast_shape(shape, additive):
    inputs, hidden = tensors(72, keys=25, heads=3, grad=True), mask(*shape, additive=additive)
    with repairs() as boost:
        output = hosts.dispatcher(*inputs, attn_mask=hidden)
    assert boost.warnings == []
    assert_close(output, reference(*inputs, hidden))
    if shape[-2] > 1:
        assert not output[:, :, 1].any()
    assert all(gradient.isfinite().all() for gradient in gradients(output, inputs))


@EITHER_WAY
def test_diffusers_key_mask_has_a_row_for_each_batch_entry(prepare):
    inputs, keys = tensors(72, keys=25), torch.arange(25) < torch.tensor([[25], [9]])
    with repairs() as boost:
        output = prepare(hosts.dispatcher)(*inputs, attn_mask=keys)
    assert boost.calls("vision-attention") == 1
    assert_close(output, reference(*inputs, keys[:, None, None]))


@EITHER_WAY
def test_a_mask_that_could_be_read_either_way_is_read_as_the_host_reads_it(prepare):
    inputs, hidden = tensors(72, queries=3, keys=9, batch=3), mask(3, 9)
    with repairs():
        output = prepare(hosts.dispatcher)(*inputs, attn_mask=hidden)
    assert_close(output, hosts.dispatcher(*(t.double() for t in inputs), attn_mask=hidden))


def test_a_learned_bias_gets_its_gradient():
    inputs, bias = tensors(72), mask(2, 20, 20, additive=True).requires_grad_()
    with repairs() as boost:
        output = hosts.direct(*inputs, attn_mask=bias)
    assert boost.calls("vision-attention") == 1
    assert_same_gradients(output, reference(*inputs, bias), [bias])


@EITHER_WAY
def test_dropout_zeroes_some_weights_and_scales_the_rest(prepare):
    query, key, _ = tensors(72, keys=72)
    identity = torch.eye(72, dtype=torch.bfloat16).expand_as(key)
    torch.manual_seed(0)
    with repairs() as boost:
        weights = prepare(hosts.direct)(query, key, identity, dropout_p=0.25)
    assert boost.calls("vision-attention") == (prepare is not compiled)
    assert 0.22 < (weights == 0).float().mean() < 0.28
    assert_close(weights, reference(query, key, identity) * (weights != 0) / 0.75)


@EITHER_WAY
@pytest.mark.parametrize(
    "reshape",
    [
        lambda q, k, v: (q[0], k[0], v[0]),
        lambda q, k, v: (q[0, 0], k[0, 0], v[0, 0]),
        lambda q, k, v: (q[None], k[None], v[None]),
        lambda q, k, v: (q[:1], k[:1, :1], v),
        lambda q, k, v: (q, k, v[..., :16]),
        lambda q, k, v: (q[:, :, :0], k, v),
        lambda q, k, v: (q, k[:, :, :0], v[:, :, :0]),
    ],
    ids=["3-D", "2-D", "5-D", "broadcast", "narrow values", "no queries", "no keys"],
)
@pytest.mark.slow
def test_every_shape_that_sdpa_takes(reshape, prepare):
    inputs = reshape(*tensors(384))
    with repairs() as boost:
        output = prepare(hosts.direct)(*inputs)
    assert (boost.calls("wide-heads"), boost.warnings) == (1, [])
    assert_close(output, reference(*inputs))


@EITHER_WAY
@pytest.mark.parametrize("queries", [5, 20])
def test_the_output_can_be_viewed_as_the_fused_kernels_can(queries, prepare):
    with repairs():
        output = prepare(hosts.direct)(*tensors(72, queries=queries))
    assert output.transpose(1, 2).is_contiguous()


@EITHER_WAY
@pytest.mark.parametrize("grad", [False, True])
def test_autocast_sets_the_gate_and_the_dtype_but_not_the_precision(prepare, grad):
    query, key, value = (t.float().requires_grad_(grad) for t in tensors(72))
    # Scores near 30, which bfloat16 would round by up to an eighth.
    inputs, bias = (query + 2, key + 2, value), mask(20, 20, additive=True).float()
    with repairs() as boost, torch.autocast("cpu", torch.bfloat16):
        output = prepare(hosts.direct)(*inputs, attn_mask=bias)
    assert (output.dtype, boost.warnings) == (torch.bfloat16, [])
    assert error(output, reference(*(t.bfloat16() for t in inputs), bias)) < 3e-3


@pytest.mark.parametrize(
    "prepare", [lambda f: f, lambda f: compiled(f, dynamic=True)], ids=["eager", "compiled"]
)
@pytest.mark.slow
def test_memory_is_linear_without_gradients(prepare):
    call = prepare(hosts.dispatcher)

    def peak(tokens):
        inputs = tensors(72, queries=tokens, batch=1, heads=1)
        padding = torch.ones(1, 1, 1, tokens, dtype=torch.bool)
        call(*inputs, attn_mask=padding)
        return peak_bytes(lambda: call(*inputs, attn_mask=padding))

    with boosted(arch="gfx1151") as boost:
        short, long = peak(1024), peak(4096)
    assert boost.calls("vision-attention") == 4
    assert long <= 4.1 * short
    assert long < 4096 * 4096 * 4 / 2


# Dynamo cannot trace Flux's `unflatten` under a mode, so this also tests a route among breaks.
@pytest.mark.parametrize(
    "prepare", [lambda f: f, lambda f: compiled(f, fullgraph=False)], ids=["eager", "compiled"]
)
@pytest.mark.slow
def test_perturbed_attention_guidance_is_kept_and_repaired(prepare):
    plain, exact = (hosts.flux(72, torch.float64, perturbed=p)() for p in (False, True))
    with repairs() as boost:
        output = prepare(hosts.flux(72, perturbed=True))()
    assert boost.warnings == []
    assert error(output, exact) < error(plain, exact) / 3


@pytest.mark.parametrize("keys", [20, 27], ids=["skipped", "not skipped"])
def test_perturbed_attention_guidance_in_one_graph(keys):
    def perturbed(*inputs):
        with AttentionScoreSkipFunctionMode():
            return hosts.dispatcher(*inputs)

    inputs = tensors(72, keys=keys)
    with repairs():
        output = compiled(perturbed)(*inputs)
    assert_close(output, inputs[2] if keys == 20 else reference(*inputs))


class Bystander(TorchFunctionMode):
    def __init__(self, on_sdpa):
        super().__init__()
        self.on_sdpa = on_sdpa

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is functional.scaled_dot_product_attention:
            self.on_sdpa()
        return func(*args, **(kwargs or {}))


def test_a_mode_sees_one_whole_call_on_the_math_backend():
    inputs, fused_was_on = tensors(72), []
    watch = Bystander(lambda: fused_was_on.append(torch.backends.cuda.flash_sdp_enabled()))
    with repairs(), watch:
        output = hosts.dispatcher(*inputs)
    assert fused_was_on == [False]
    assert_close(output, reference(*inputs))


def test_overlapping_threads_leave_the_backend_switches_as_they_were():
    inputs, outputs = tensors(72), []
    second_is_inside, first_has_left = threading.Event(), threading.Event()

    def run(on_sdpa):
        with Bystander(on_sdpa):
            outputs.append(hosts.direct(*inputs))

    second = threading.Thread(
        target=run, args=[lambda: (second_is_inside.set(), first_has_left.wait(60))]
    )
    with repairs():
        run(lambda: (second.start(), second_is_inside.wait(60)))
        first_has_left.set()
        second.join()
    was_restored = torch.backends.cuda.flash_sdp_enabled()
    torch.backends.cuda.enable_flash_sdp(True)
    assert was_restored
    assert_close(outputs[1], reference(*inputs))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_causal_bias_keeps_its_meaning():
    inputs = tensors(72, keys=27)
    with repairs():
        output = hosts.dispatcher(*inputs, attn_mask=causal_lower_right(20, 27))
    assert_close(output, reference(*inputs, torch.ones(20, 27, dtype=torch.bool).tril(7)))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors_are_repaired():
    parts = [tensors(72, queries=n)[0][0].contiguous() for n in (5, 9)]
    nested = torch.nested.nested_tensor(parts)
    with repairs() as boost:
        output = hosts.direct(nested, nested, nested)
    assert (boost.calls("vision-attention"), boost.warnings) == (1, [])
    for found, part in zip(output.unbind(), parts, strict=True):
        assert_close(found, reference(part, part, part), slack=2)


def test_a_keyword_of_a_later_torch_is_honoured_and_repaired():
    sdpa, inputs = functional.scaled_dot_product_attention, tensors(72)

    def later_sdpa(*args, gain, **kwargs):
        return gain * sdpa(*args, **kwargs)

    with repairs(), mock.patch.object(functional, "scaled_dot_product_attention", later_sdpa):
        output = hosts.direct(*inputs, gain=2)
    assert_close(output, 2 * reference(*inputs))


@pytest.mark.parametrize("in_dims", [(0, 0, 0, 0), (None, None, None, 0), (None, 0, None, None)])
def test_vmap_is_repaired(in_dims):
    arguments = [*tensors(72), mask(2, 1, 20, 20)]
    given = [t if dim == 0 else t[:1] for t, dim in zip(arguments, in_dims, strict=True)]
    with repairs() as boost:
        output = torch.vmap(lambda q, k, v, m: hosts.direct(q, k, v, attn_mask=m), in_dims)(*given)
    assert (boost.calls("vision-attention"), boost.warnings) == (1, [])
    q, k, v, m = (t.expand_as(whole) for t, whole in zip(given, arguments, strict=True))
    assert_close(output.squeeze(1), reference(q, k, v, m))


def test_a_repair_that_fails_says_that_output_may_be_wrong():
    with repairs() as boost, mock.patch.object(torch, "dropout", side_effect=RuntimeError("lost")):
        assert hosts.direct(*tensors(72)).isnan().all()
        assert hosts.direct(*tensors(72, queries=9)).isnan().all()
    (warning,) = boost.warnings
    assert "vision-attention" in warning
    assert "may be wrong" in warning
