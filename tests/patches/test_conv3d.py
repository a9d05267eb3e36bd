"""`conv3d` at torch's site and at Diffusers' causal layers. `test_sampled.py` has its trial."""

import importlib
import sys

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.autoencoders import autoencoder_kl_wan as wan
from diffusers.models.autoencoders.autoencoder_kl_minimax_h3 import MiniMaxH3VideoCausalConv3d
from torch.utils._device import DeviceContext
from torch.utils.flop_counter import FlopCounterMode

from rocm_boost import installed
from rocm_boost.ops.conv_geometry import Geometry
from rocm_boost.state import process
from rocm_boost.verdicts import State
from tests.rig.boost import boosted
from tests.rig.convolution import error_of, exact, operands

TORCH, CAUSAL = "torch.conv3d", "diffusers.causal-conv"
METHODS = pytest.mark.parametrize("method", ["triton", "conv2d"])
SAME = Geometry(padding=(1, 1, 1))


def enabled(method="conv2d", **variables):
    return boosted(enable="conv3d", set=f"conv3d.method={method}", **variables)


def calls():
    return {site: n for site in (TORCH, CAUSAL) if (n := process.tally("conv3d", site).calls)}


@pytest.fixture
def tensors(device):
    return operands((2, 4, 3, 5, 8), 6, dtype=torch.float32, device=device)


@pytest.fixture
def layer(device):
    torch.manual_seed(0)
    return wan.WanCausalConv3d(4, 6, 3, padding=1).to(device).requires_grad_(False)


def causal_answer(layer, *frames):
    x = torch.cat(frames, 2)
    front = 2 - (x.size(2) - frames[-1].size(2))
    return exact(x, layer.weight, layer.bias, Geometry(padding=(0, 1, 1), causal_padding=front))


def assert_close(output, expected):
    assert output.shape == expected.shape
    assert error_of(output, expected) < (1e-3 if output.dtype == torch.float32 else 5e-3)


class CastsItsWeights(torch.nn.Conv3d):
    """As ComfyUI's layers do, which keep their weights in another dtype."""

    def forward(self, x):
        return self._conv_forward(x, self.weight.to(x.dtype), self.bias.to(x.dtype))


def as_module(kind, weight, bias, **options):
    module = kind(weight.size(1), weight.size(0), weight.shape[2:], **options).to(weight)
    module.load_state_dict({"weight": weight, "bias": bias})
    return module.requires_grad_(False)


CALLERS = {
    "function": lambda x, w, b: F.conv3d(x, w, b, padding=1),
    "keywords": lambda x, w, b: torch.conv3d(input=x, weight=w, bias=b, padding=[1]),
    "same": lambda x, w, b: F.conv3d(x, w, b, padding="same"),
    "valid": lambda x, w, b: F.conv3d(F.pad(x, [1] * 6), w, b, padding="valid"),
    "module": lambda x, w, b: as_module(torch.nn.Conv3d, w, b, padding=1)(x),
    "subclass": lambda x, w, b: as_module(CastsItsWeights, w.double(), b.double(), padding=1)(x),
    "script": lambda x, w, b: torch.jit.script(as_module(torch.nn.Conv3d, w, b, padding=1))(x),
    "inference mode": torch.inference_mode()(lambda x, w, b: F.conv3d(x, w, b, padding=1)),
}


@METHODS
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("caller", CALLERS)
def test_every_way_of_calling_torch_is_reached(tensors, caller, method):
    with enabled(method) as boost:
        output = CALLERS[caller](*tensors)
        assert calls() == {TORCH: 1}
    assert_close(output, exact(*tensors, SAME))
    assert not boost.warnings


def test_an_input_without_a_batch(tensors):
    x, weight, bias = tensors
    with enabled():
        output = F.conv3d(x[0], weight, bias)
        assert calls() == {TORCH: 1}
    assert_close(output, exact(x[:1], weight, bias)[0])


@METHODS
@pytest.mark.parametrize("library", [True, False])
@pytest.mark.parametrize("last", ["", "x", "weight", "x and cache"])
def test_outputs_keep_stocks_strides(tensors, layer, method, library, last):
    x, cached = tensors[0], tensors[0][:, :, :2].clone()
    order = {"memory_format": torch.channels_last_3d}
    x = x.contiguous(**order) if "x" in last else x
    cached = cached.contiguous(**order) if "cache" in last else cached
    layer = layer.to(**order) if last == "weight" else layer

    def outputs():
        return [F.conv3d(x, layer.weight), layer(x), layer(x, cached), layer(x[:, :, :1])]

    with torch.backends.cudnn.flags(enabled=library, allow_tf32=True):
        stock = outputs()
        with enabled(method):
            ours = outputs()
            assert calls() == {TORCH: 1, CAUSAL: 3}
    assert [each.stride() for each in ours] == [each.stride() for each in stock]


def test_autocast(tensors, layer, device):
    x = tensors[0]
    with enabled(), torch.autocast(device, torch.bfloat16):
        outputs = F.conv3d(*tensors), layer(x, x[:, :, :1])
        assert calls() == {TORCH: 1, CAUSAL: 1}
    assert [each.dtype for each in outputs] == [torch.bfloat16] * 2
    assert_close(outputs[0], exact(*tensors))
    assert_close(outputs[1], causal_answer(layer, x[:, :, :1], x))


@METHODS
def test_a_default_device_does_not_slow_each_step(tensors, layer, device, method, monkeypatch):
    seen, own = [], DeviceContext.__torch_function__

    def counted(mode, function, *args, **kwargs):
        seen.append(function)
        return own(mode, function, *args, **kwargs)

    monkeypatch.setattr(DeviceContext, "__torch_function__", counted)
    with enabled(method), torch.device(device):
        output = layer(tensors[0])
        assert calls() == {CAUSAL: 1}
    assert 0 < len(seen) < 12
    assert_close(output, causal_answer(layer, tensors[0]))


def counting_flops(x, weight, bias):
    with FlopCounterMode(display=False) as counter:
        F.conv3d(x, weight, bias)
    return torch.tensor(counter.get_total_flops())


UNCOVERED = {
    "gradients": lambda x, w, b: torch.autograd.grad(F.conv3d(x, w.requires_grad_()).sum(), w)[0],
    "groups": lambda x, w, b: F.conv3d(x, w[:, :2], b, groups=2),
    "float64": lambda x, w, b: F.conv3d(x.double(), w.double()),
    "uneven padding": lambda x, w, b: F.conv3d(x, w[..., :2], padding="same"),
    "an empty batch": lambda x, w, b: F.conv3d(x[:0], w, b),
    "a dispatch mode": counting_flops,
    "vmap": lambda x, w, b: torch.vmap(lambda each: F.conv3d(each, w, b))(x),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("case", UNCOVERED)
def test_what_it_does_not_cover_stays_stock(tensors, case):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        expected = UNCOVERED[case](*tensors)
        with enabled() as boost:
            assert torch.equal(UNCOVERED[case](*tensors), expected)
            assert (calls(), boost.warnings) == ({}, [])
            # `vmap` has a rule of its own for the op, so that call never reaches us.
            assert process.tally("conv3d", "torch.conv3d").declines or case == "vmap"


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w, b: F.conv3d(x, w[:, :3]),
        lambda x, w, b: F.conv3d(x, w[0]),
        lambda x, w, b: F.conv3d(x[0, 0], w),
        lambda x, w, b: F.conv3d(x, w.half()),
        lambda x, w, b: F.conv3d(x, w, b[1:]),
        lambda x, w, b: F.conv3d(x, w, stride=0),
        lambda x, w, b: F.conv3d(x, w, stride=(1, 1)),
        lambda x, w, b: F.conv3d(x, w, padding=-1),
        lambda x, w, b: F.conv3d(x, w, padding="full"),
        lambda x, w, b: F.conv3d(x, w, stride=2, padding="same"),
        lambda x, w, b: F.conv3d(x, w, dilation=2),
        lambda x, w, b: wan.WanCausalConv3d(4, 6, 3, padding=1).to(x)(x, x[:, :, :1, 1:]),
        lambda x, w, b: wan.WanCausalConv3d(5, 6, 3, padding=1).to(x)(x),
    ],
)
@torch.no_grad()
def test_torchs_own_errors_pass_through(tensors, call):
    with pytest.raises(RuntimeError) as stock:
        call(*tensors)
    with enabled() as boost, pytest.raises(RuntimeError) as ours:
        call(*tensors)
    assert (str(ours.value), boost.warnings) == (str(stock.value), [])


@METHODS
@pytest.mark.parametrize("cached", [0, 1, 2])
def test_a_causal_layer(tensors, layer, method, cached):
    x, earlier = tensors[0], [tensors[0][:, :, :cached].neg()][:cached]
    with enabled(method):
        output = layer(x, *earlier)
        assert calls() == {CAUSAL: 1}
    assert_close(output, causal_answer(layer, *earlier, x))


@METHODS
@torch.no_grad()
def test_frames_that_are_only_padding_are_never_multiplied(tensors, layer, method):
    x = tensors[0][:, :, :1]
    expected = causal_answer(layer, x)
    layer.weight[:, :, :2] = torch.nan
    with enabled(method):
        assert_close(layer(x), expected)


@METHODS
@torch.no_grad()
def test_a_causal_layer_with_a_reflected_border(tensors, device, method):
    layer = MiniMaxH3VideoCausalConv3d(4, 6, 3, (2, 1, 1), 1, 2).to(device)
    with enabled(method):
        output = layer(tensors[0])
        assert calls() == {CAUSAL: 1}
    padded = F.pad(tensors[0], (1, 1, 1, 1, 0, 0), "reflect")
    assert_close(
        output, exact(padded, layer.weight, layer.bias, Geometry((2, 1, 1), causal_padding=2))
    )


@pytest.mark.parametrize("place", ["layer", "class", "function"])
def test_a_programs_own_convolution_still_runs(tensors, layer, monkeypatch, place):
    """Seamless tiling and profilers replace these."""
    x, own = tensors[0], torch.nn.Conv3d._conv_forward
    with enabled(), monkeypatch.context() as patch:
        if place == "layer":
            patch.setattr(layer, "_conv_forward", lambda *args: -own(layer, *args))
        elif place == "class":
            patch.setattr(torch.nn.Conv3d, "_conv_forward", lambda *args: -own(*args))
        else:
            patch.setattr(F, "conv3d", lambda *args: -torch.conv3d(*args))
        output = layer(x)
        assert calls() == {TORCH: 1}
    assert_close(output, -causal_answer(layer, x))


def test_a_release_that_pads_otherwise_runs_its_own_code(tensors, tmp_path, monkeypatch):
    source = installed.source_of(wan).replace("F.pad(x, padding)", "F.pad(x, padding, value=1)")
    (tmp_path / "later.py").write_text(source, encoding="utf-8")
    spec = importlib.util.spec_from_file_location(wan.__name__, tmp_path / "later.py")
    later = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, wan.__name__, later)
    spec.loader.exec_module(later)
    x, layer = tensors[0], later.WanCausalConv3d(4, 6, 3, padding=1).to(tensors[0])
    with enabled(), torch.no_grad():
        output = layer(x)
        assert (process.sites[CAUSAL].state, calls()) == (State.UNSUPPORTED, {TORCH: 1})
    assert_close(output, exact(F.pad(x, layer._padding, value=1), layer.weight, layer.bias))


def test_the_kill_switch_restores_torch():
    own = vars(torch.nn.Conv3d)["_conv_forward"]

    def is_patched():
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key("aten::conv3d", "BackendSelect")
        return has_kernel, vars(torch.nn.Conv3d)["_conv_forward"] is not own

    with enabled():
        assert is_patched() == (True, True)
    with enabled(disable=TORCH):
        assert is_patched() == (False, False)
    with boosted(arch="gfx942"):  # No patch could apply there.
        assert is_patched() == (False, False)


@pytest.mark.slow
@pytest.mark.parametrize("site", [TORCH, CAUSAL])
def test_one_compiled_graph_serves_every_size_and_obeys_the_kill_switch(device, layer, site):
    plain = as_module(torch.nn.Conv3d, layer.weight, layer.bias, padding=1)
    model = (lambda x: layer(x, x[:, :, :1])) if site == CAUSAL else plain
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    with enabled():
        for height, stance in ((7, "default"), (11, "fail_on_recompile")):
            x = torch.randn(1, 4, 5, height, 8, device=device)
            with torch.compiler.set_stance(stance):
                output = compiled(x)
        assert calls() == {site: 2}
    answer = exact(x, layer.weight, layer.bias, SAME)
    answer = causal_answer(layer, x[:, :, :1], x) if site == CAUSAL else answer
    assert_close(output, answer)
    with enabled(disable="conv3d"):
        assert_close(compiled(x), answer)
        assert calls() == {}


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_nothing_of_ours(tensors, layer, strict):
    with enabled():
        program = torch.export.export(layer, tuple(tensors[:1]), strict=strict)
    assert "rocm_boost" not in program.graph_module.code
    assert_close(program.module()(tensors[0]), causal_answer(layer, tensors[0]))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@torch.no_grad()
def test_a_whole_decode_is_as_near_float64_as_stocks(dtype):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = torch.nn.Module.to(wan.AutoencoderKLWan(), dtype)
        latents = torch.randn(1, 16, 3, 16, 16, dtype=dtype)
    outputs = [model.decode(latents).sample]
    for method in ("triton", "conv2d"):
        with enabled(method):
            outputs.append(model.decode(latents).sample)
            assert calls()[CAUSAL] > 90
    expected = model.double().decode(latents.double()).sample
    stock, *ours = (error_of(output, expected) for output in outputs)
    assert max(ours) < max(2 * stock, 1e-4), (stock, ours)
