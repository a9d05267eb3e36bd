"""Calls that must stay SGLang's own, each after a plain call that has left its plan behind."""

import contextlib

import pytest
import torch

from tests.rig.boost import boosted
from tests.rig.linear_layer import Linear

pytestmark = pytest.mark.usefixtures("no_aiter_yet")


@pytest.fixture
def layer(host):
    return Linear(host)


@pytest.fixture(autouse=True)
def only_the_plain_call_is_taken(layer, aiter):
    with boosted(arch="gfx1250", enable="gemm") as boost:
        layer.check(layer.input(6))
        yield
        assert (len(aiter.calls), boost.calls("gemm"), boost.warnings) == (1, 1, [])


def test_float32(host):
    layer = Linear(host, dtype=torch.float32)
    layer.assert_stock(layer.input(6))


@pytest.mark.parametrize("operand", ["x", "weight", "bias"])
@pytest.mark.parametrize("target", [torch.float16, "meta"], ids=str)
def test_one_operand_unlike_the_others(layer, operand, target):
    x = layer.input(6)
    if operand == "x":
        x = x.to(target)
    elif operand == "weight":
        layer.weight = torch.nn.Parameter(layer.weight.to(target), requires_grad=False)
    else:
        layer.bias = layer.bias.to(target)
    with contextlib.suppress(RuntimeError):  # torch refuses most of these, and aiter may fault.
        layer(x)


@pytest.mark.parametrize("rows", [(), (0,)], ids=["1-D", "empty"])
def test_shapes(layer, rows):
    layer.assert_stock(layer.input(*rows))


def test_a_wrong_shape_raises_torchs_own_error(layer):
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        layer(layer.random(6, 41))


def test_strided_input(layer):
    layer.assert_stock(layer.random(40, 6).T)


def test_strided_weight(layer):
    layer.weight.data = layer.random(40, 24).T
    layer.assert_stock(layer.input(6))


@pytest.mark.parametrize("bias", [lambda b: b[::2], lambda b: b[:1], lambda b: b[None, :24]])
def test_odd_bias(layer, bias):
    layer.bias = bias(layer.random(48))
    layer.assert_stock(layer.input(6))


@pytest.mark.parametrize("operand", ["x", "weight", "bias"])
def test_gradients(layer, operand):
    x = layer.input(6)
    (x if operand == "x" else getattr(layer, operand)).requires_grad_()
    layer.assert_stock(x)


def test_autocast_to_another_dtype(layer):
    with torch.autocast("cpu", torch.float16):
        layer.assert_stock(layer.input(6))


def test_meta_tensors(host):
    layer = Linear(host, "meta")
    assert layer(layer.input(6)).shape == (6, 24)


def test_batch_invariant_mode(layer, monkeypatch):
    monkeypatch.setenv("SGLANG_ENABLE_DETERMINISTIC_INFERENCE", "1")
    layer.assert_stock(layer.input(7))
