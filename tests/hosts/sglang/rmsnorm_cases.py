"""`sglang-rmsnorm`, through SGLang's own layers and vLLM's own Python."""

import contextlib
import importlib
import sys
import types
from unittest import mock

import pytest
import torch

import rocm_boost
from rocm_boost.state import process
from tests.hosts.sglang import radeon  # noqa: F401
from tests.rig.boost import boosted
from tests.rig.installation import patch
from tests.rig.launches import since
from tests.rig.rocm_torch import rocm_torch

NAME = "sglang-rmsnorm"
WIDTH, EPSILON = 64, 1e-6
SIX_ARGUMENTS = "takes 4 positional arguments but 6 were given"
layernorm = importlib.import_module("sglang.srt.layers.layernorm")
both_classes = pytest.mark.parametrize("kind", ["RMSNorm", "GemmaRMSNorm"])


def normed(x, factor, measured=WIDTH):
    x = x.double()
    return x * (x[..., :measured].square().mean(-1, keepdim=True) + EPSILON).rsqrt() * factor


@pytest.fixture
def kernels():
    """Stands in for vLLM's two compiled ops, with their demands. Yields the names of those run."""
    ran, library = [], torch.library.Library("_C", "FRAGMENT")

    def rms_norm(out, x, weight, epsilon):
        assert (weight.dtype, epsilon, x.numel() > 0) == (x.dtype, EPSILON, True)
        ran.append("plain")
        out.copy_(normed(x, weight))

    def fused_add_rms_norm(x, residual, weight, epsilon):
        assert (weight.dtype, epsilon, x.numel() > 0) == (x.dtype, EPSILON, True)
        assert (residual.dtype, residual.is_contiguous(), x.stride(-1)) == (x.dtype, True, 1)
        ran.append("fused")
        x.copy_(normed(residual.add_(x), weight))

    for op, outputs in ((rms_norm, "Tensor b"), (fused_add_rms_norm, "Tensor(b!) b")):
        library.define(f"{op.__name__}(Tensor(a!) a, {outputs}, Tensor weight, float eps) -> ()")
        library.impl(op.__name__, op, "CPU")
        library.impl(op.__name__, lambda *_: None, "Meta")
    yield ran
    library._destroy()


@contextlib.contextmanager
def running_on(card="gfx1151", **variables):
    with rocm_torch(card), boosted(**variables) as boost, torch.no_grad():
        yield
        assert boost.warnings == []


def layer_and_factor(kind, dtype=torch.bfloat16, **options):
    layer, weight = getattr(layernorm, kind)(WIDTH, EPSILON, **options).to(dtype), normal(WIDTH)
    load = getattr(layer.weight, "weight_loader", lambda to, data: to.data.copy_(data))
    load(layer.weight, weight)
    return layer, weight.double() + kind.startswith("Gemma")


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def assert_close(actual, expected):
    torch.testing.assert_close(actual.double(), expected, atol=3e-2, rtol=2e-2)


def check(layer, factor, x, *addends, measured=WIDTH):
    given = [each.clone() for each in (x, *addends)]
    total, returned = sum(each.double() for each in given), layer(x, *addends)
    assert_close(returned[0] if addends else returned, normed(total, factor, measured))
    if addends:
        assert_close(returned[1], total)
    assert all(map(torch.equal, given, (x, *addends)))
    return returned


X, RESIDUAL, ADDEND = normal(3, 5, WIDTH)
INPUTS = {
    "residual": (X, RESIDUAL),
    "addend": (X, RESIDUAL, ADDEND),
    "heads": tuple(normal(2, 3, 4, WIDTH)),
    "strided": tuple(normal(2, WIDTH, 5).mT),
}


@both_classes
@pytest.mark.parametrize("inputs", INPUTS.values(), ids=INPUTS)
def test_a_residual_reaches_vllms_fused_kernel(kind, inputs, kernels):
    with running_on(disable=NAME), pytest.raises(TypeError, match=SIX_ARGUMENTS):
        check(*layer_and_factor(kind), *inputs)
    with running_on():
        check(*layer_and_factor(kind), *inputs)
        found = patch(rocm_boost.status(), NAME)
    assert (kernels, found["state"], found["calls"]) == (["fused"], "on", 1)


@both_classes
def test_a_call_that_works_is_left_alone(kind, kernels):
    with running_on():
        check(*layer_and_factor(kind), X)
        assert (kernels, process.calls(NAME)) == (["plain"], 0)


@pytest.mark.parametrize("inputs", [(X,), (X, RESIDUAL)], ids=["alone", "residual"])
def test_what_the_kernels_cannot_do_is_still_right(inputs, kernels):
    with running_on():
        check(*layer_and_factor("RMSNorm", var_hidden_size=16), *inputs, measured=16)
        check(*layer_and_factor("RMSNorm"), *(each[:0] for each in inputs))
        for kind in ("RMSNorm", "GemmaRMSNorm"):
            check(*layer_and_factor(kind, torch.float32), *inputs)
        returned = check(*layer_and_factor("RMSNorm", override_orig_dtype=torch.float32), *inputs)
        assert returned[0].dtype == torch.float32
        assert (kernels, process.calls(NAME)) == ([], 5)


def test_a_residual_in_float32_stays_so(kernels):
    with running_on():
        layer, factor = layer_and_factor("RMSNorm", fp32_residual=True)
        assert check(layer, factor, X, RESIDUAL)[1].dtype == torch.float32
        check(*layer_and_factor("RMSNorm"), X, RESIDUAL.float())
    assert kernels == []


@both_classes
def test_a_vllm_without_its_compiled_ops(kind):
    with running_on(disable=NAME), pytest.raises(AttributeError, match="rms_norm"):
        check(*layer_and_factor(kind), X)
    with running_on():
        check(*layer_and_factor(kind), X)
        check(*layer_and_factor(kind), X, RESIDUAL)


def test_the_other_norms_need_no_repair():
    with running_on(disable=NAME):
        check(*layer_and_factor("Gemma3RMSNorm"), X)
        layer, factor = layer_and_factor("Gemma4RMSNorm")
        check(layer, factor - 1, X)


def test_batch_invariant_mode_keeps_sglangs_own_path(kernels, monkeypatch):
    monkeypatch.setattr(layernorm, "is_batch_invariant_mode_enabled", lambda: True)
    monkeypatch.setattr(layernorm, "get_exec", mock.Mock(), raising=False)
    with running_on():
        check(*layer_and_factor("RMSNorm"), X, RESIDUAL)
    assert kernels == ([] if since("sglang", "0.5.17") else ["fused"])


def test_it_compiles_into_one_graph(kernels, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # Dynamo saves its random state.
    with boosted(arch="gfx1151"), torch.no_grad():
        layer, factor = layer_and_factor("RMSNorm")
        compiled = torch.compile(layer.forward_hip, fullgraph=True, backend="eager")
        check(compiled, factor, X, RESIDUAL)
    assert kernels == ["fused"]


def test_an_instinct_card_needs_enable(kernels):
    with running_on("gfx942"), pytest.raises(TypeError, match=SIX_ARGUMENTS):
        check(*layer_and_factor("RMSNorm"), X, RESIDUAL)
    with running_on("gfx942", enable=NAME):
        check(*layer_and_factor("RMSNorm"), X, RESIDUAL)


def test_a_layer_that_outlives_the_patch_is_stock_again(kernels):
    with running_on():
        layer, factor = layer_and_factor("RMSNorm")
        check(layer, factor, X, RESIDUAL)
    with running_on(disable=NAME), pytest.raises(TypeError, match=SIX_ARGUMENTS):
        check(layer, factor, X, RESIDUAL)


def vllm_with_six_arguments():
    def fused_add_rms_norm(out, x, residual_out, residual, weight, epsilon):
        out.copy_(normed(residual_out.copy_(x + residual), weight))

    return types.SimpleNamespace(fused_add_rms_norm=fused_add_rms_norm, rms_norm=None)


@pytest.mark.parametrize("ops", [None, vllm_with_six_arguments()], ids=["no-vllm", "amds-fork"])
def test_nothing_is_replaced_where_sglang_works(ops):
    try:
        with mock.patch.dict(sys.modules, {"vllm._custom_ops": ops}):
            importlib.reload(layernorm)
        with running_on(enable=NAME):
            for kind in ("RMSNorm", "GemmaRMSNorm"):
                check(*layer_and_factor(kind), X, RESIDUAL)
                assert not hasattr(getattr(layernorm, kind).forward_hip, "__wrapped__")
    finally:
        importlib.reload(layernorm)
