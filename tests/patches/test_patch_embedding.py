"""`patch-embedding`: a repair on RDNA 3 and 3.5, and a speed-up elsewhere."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d
from torch.utils.checkpoint import checkpoint
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionPatchEmbed

import rocm_boost
from rocm_boost.ops.conv_geometry import Geometry
from rocm_boost.state import process
from tests.rig.boost import boosted
from tests.rig.convolution import error_of, exact, operands
from tests.rig.scripted_convolution import ScriptedConvolutions
from tests.rig.scripted_trial import ScriptedTrial

NAME = "patch-embedding"


class Crash(Exception):
    pass


@contextlib.contextmanager
def crashing_library():
    """Stands in for the segfault, forwards and backwards."""

    def crash(*_):
        raise Crash

    with torch.library._scoped_library("aten", "IMPL") as library:
        for op in ("convolution", "convolution_backward"):
            for key in ("CPU", "CUDA"):
                library.impl(op, crash, key)
        yield


@pytest.fixture
def tower(device):
    torch.manual_seed(0)
    config = SimpleNamespace(patch_size=4, temporal_patch_size=2, in_channels=3, hidden_size=24)
    return Qwen3VLVisionPatchEmbed(config).to(device)


@pytest.fixture
def pixels(device):
    return torch.randn(10, 96, generator=torch.Generator().manual_seed(0)).to(device)


def answer(tower, pixels):
    return pixels.double() @ tower.proj.weight.flatten(1).double().T + tower.proj.bias


@pytest.mark.parametrize("arch", ["gfx1100", "gfx1103", "gfx1150", "gfx1151"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_convolution_never_runs(tower, pixels, arch, mode):
    with crashing_library(), boosted(arch=arch) as boost, mode():
        output = tower(pixels)
        assert (process.calls(NAME), boost.warnings) == (1, [])
    assert error_of(output, answer(tower, pixels).detach()) < 1e-6


@pytest.mark.parametrize("variables", [{"arch": "gfx1201"}, {"arch": "gfx1151", "disable": NAME}])
def test_elsewhere_it_does(tower, pixels, variables):
    with crashing_library(), boosted(**variables), pytest.raises(Crash):
        tower(pixels)


def compiled(model):
    return torch.compile(model, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: lambda x: checkpoint(model, x, use_reentrant=False),
        pytest.param(compiled, marks=pytest.mark.slow),
    ],
    ids=["eager", "checkpointed", "compiled"],
)
def test_training(tower, pixels, wrap):
    leaves = [pixels.requires_grad_(), *tower.parameters()]
    expected = torch.autograd.grad(answer(tower, pixels).square().sum(), leaves)
    with crashing_library(), boosted(arch="gfx1151") as boost:
        found = torch.autograd.grad(wrap(tower)(pixels).square().sum(), leaves)
    assert max(map(error_of, found, expected)) < 1e-5
    assert not boost.warnings


def test_a_frozen_layers_output_can_be_trained_on_in_place(tower, pixels):
    position = torch.nn.Parameter(pixels.new_zeros(24, 1, 1, 1))
    with boosted(arch="gfx1151"), torch.no_grad():
        output = tower.proj(pixels.view(10, 3, 2, 4, 4))
        assert process.calls(NAME) == 1
    output += position
    output.sum().backward()
    assert position.grad.eq(10).all()


def test_training_under_autocast(tower, pixels, device):
    with crashing_library(), boosted(arch="gfx1151"):
        with torch.autocast(device, torch.bfloat16):
            output = tower(pixels)
        output.sum().backward()
    assert output.dtype == torch.bfloat16
    assert error_of(tower.proj.weight.grad.flatten(1), pixels.double().sum(0).expand(24, -1)) < 1e-2


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last_3d], ids=str)
@pytest.mark.parametrize(
    ("sizes", "kernel"), [((2, 4, 3, 9, 8), (1, 2, 2)), ((5, 3, 2, 4, 4), (2, 4, 4))]
)
def test_outputs_keep_stocks_strides(device, sizes, kernel, order):
    x, weight, bias = operands(sizes, 6, kernel, torch.float32, device)
    x = x.contiguous(memory_format=order)
    stock = F.conv3d(x, weight, bias, kernel)
    with boosted(arch="gfx1100"):
        output = F.conv3d(x, weight, bias, kernel)
        assert process.calls(NAME) == 1
    assert output.stride() == stock.stride()
    assert not output._is_view()
    assert error_of(output, exact(x, weight, bias, Geometry(kernel))) < 1e-6


@pytest.mark.parametrize("is_training", [False, True])
def test_a_causal_layers_pointwise_convolution(is_training):
    layer, x = WanCausalConv3d(4, 6, 1), torch.randn(1, 4, 2, 3, 5)
    with crashing_library(), boosted(arch="gfx1151"), torch.set_grad_enabled(is_training):
        output = layer(x)
    assert error_of(output, exact(x, layer.weight, layer.bias).detach()) < 1e-6


def test_other_convolutions_are_left_alone():
    x, weight, bias = operands((1, 2, 4, 4, 4), 3, (2, 2, 2))
    with boosted(arch="gfx1151"):
        F.conv3d(x, weight, bias)
        F.conv3d(x, weight, bias, 2, dilation=2)
        assert process.calls(NAME) == 0


@pytest.mark.parametrize(("stock_seconds", "choice"), [(1.0, NAME), (0.0, "stock")])
def test_elsewhere_a_trial_decides_and_training_stays_stock(monkeypatch, stock_seconds, choice):
    x, weight, bias = operands((64, 3, 2, 4, 4), 8, (2, 4, 4), torch.float32)
    with ScriptedConvolutions(monkeypatch).running("gfx1201") as card, boosted():
        card.seconds["stock"] = lambda _: stock_seconds
        output = F.conv3d(x, weight, bias, (2, 4, 4))
        F.conv3d(x, weight.requires_grad_(), bias, (2, 4, 4))
        assert process.calls(NAME) == (choice == NAME)
    assert [result.choice.patch for result in ScriptedTrial.stored()] == [choice]
    assert error_of(output, exact(x, weight.detach(), bias, Geometry((2, 4, 4)))) < 1e-6


@pytest.mark.parametrize(("rows", "calls"), [(512, 1), (513, 0)])
def test_it_keeps_clear_of_rdna_4s_wrong_float32_products(rows, calls):
    with boosted(arch="gfx1201", enable=NAME):
        F.conv3d(*operands((1, 1, 1, rows, 1024), 1, (1, 1, 1), torch.float32))
        assert process.calls(NAME) == calls


@pytest.mark.parametrize(
    ("arch", "state", "reason"),
    [("gfx1151", "on", "known fault"), ("gfx1201", "trial", "measured")],
)
def test_status(arch, state, reason):
    with boosted(arch=arch):
        (row,) = (patch for patch in rocm_boost.status()["patches"] if patch["name"] == NAME)
    assert row["state"] == state
    assert reason in row["reason"]
