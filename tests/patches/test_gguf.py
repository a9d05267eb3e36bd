"""`gguf` through Diffusers' own function and layer."""

import contextlib
import functools

import gguf
import pytest
import torch
import wrapt
from diffusers.quantizers.gguf import utils as host
from diffusers.quantizers.gguf.utils import dequantize_gguf_tensor
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

from rocm_boost.bench.workloads.diffusers_gguf import exact_values, random_layer
from rocm_boost.bench.workloads.inputs import Inputs
from rocm_boost.calls.gguf.seeded import with_finite_scales
from rocm_boost.ops import compare
from rocm_boost.ops.gguf_formats import FORMATS
from rocm_boost.state import process
from rocm_boost.tuning import trial
from rocm_boost.tuning.results import Candidate
from tests.rig.boost import boosted
from tests.rig.gguf_weights import HOSTS_TYPES, assert_same_bits, parameter, random_bytes, stock
from tests.rig.rocm_torch import rocm_torch
from tests.rig.scripted_trial import ScriptedTrial

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's overflows.

TYPES = gguf.GGMLQuantizationType
enabled = functools.partial(boosted, arch="gfx1151", enable="gguf")
every_type = pytest.mark.parametrize("quant_type", HOSTS_TYPES)


def layer_and_input(device, quant_type="Q4_K", dtype=torch.bfloat16, rows=8):
    inputs = Inputs(device, dtype)
    return random_layer(inputs, rows, 256, quant_type), inputs.normal(3, 256)


def reason():
    (only,) = process.tally("gguf", "diffusers.gguf").declines.values()
    return only


@every_type
def test_every_type_of_the_hosts_has_the_same_bits(device, quant_type):
    data = random_bytes(quant_type, 19, 768, device)
    expected = stock(data, quant_type)
    with enabled() as boost:
        assert_same_bits(host.dequantize_gguf_tensor(parameter(data, quant_type)), expected)
        assert (boost.calls("gguf"), boost.warnings) == (1, [])


@every_type
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_layer_multiplies_by_the_same_bits(device, quant_type, dtype, monkeypatch):
    layer, x = layer_and_input(device, quant_type, dtype)
    data = random_bytes(quant_type, 8, 256, device)
    layer.weight = parameter(data, quant_type)
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, weight, bias: weight)
    with enabled() as boost:
        monkeypatch.setattr(torch.Tensor, "to", must_not_cast(torch.Tensor.to), raising=False)
        weight = layer(x)
        assert boost.calls("gguf") == 1
    monkeypatch.undo()
    assert_same_bits(weight, stock(data, quant_type, dtype))


def must_not_cast(to):
    def checked(tensor, *args, **kwargs):
        result = to(tensor, *args, **kwargs)
        assert tensor.shape != (8, 256) or result is tensor, "the cast was a pass of its own"
        return result

    return checked


@every_type
def test_it_agrees_with_the_formats_own_package(device, quant_type):
    data = with_finite_scales(random_bytes(quant_type, 4, 512, device), quant_type)
    with enabled() as boost:
        weight = host.dequantize_gguf_tensor(parameter(data, quant_type))
        assert boost.calls("gguf") == 1
    exact = exact_values(data, quant_type)
    assert (weight - exact).norm() < 1e-3 * exact.norm()


@pytest.mark.parametrize("shape", [(-1,), (2, 3, -1)])
def test_rows_from_the_middle_in_any_shape_by_an_imported_name(device, shape):
    data = random_bytes("Q5_0", 7, 32, device)[1:].view(shape)  # 22 bytes into its storage.
    with enabled() as boost, torch.inference_mode():
        weight = dequantize_gguf_tensor(parameter(data, "Q5_0"))
        assert boost.calls("gguf") == 1
    assert_same_bits(weight, stock(data, "Q5_0"))


def test_gradients_pass_through_a_frozen_layer(device):
    layer, x = layer_and_input(device)
    layer.bias.requires_grad_()

    def gradients():
        return torch.autograd.grad(layer(x.requires_grad_()).square().sum(), (x, layer.bias))

    expected = gradients()
    with enabled() as boost:
        assert all(map(torch.equal, gradients(), expected))
        assert boost.calls("gguf") == 1


@pytest.mark.parametrize(
    ("cause", "words"),
    [
        ("columns", "not contiguous"),
        ("misaligned", "aligned"),
        ("float64", "computes in float64"),
        ("watched", "dispatch mode"),
        ("on the CPU", "needs a GPU"),
    ],
)
def test_what_it_does_not_cover_stays_stock(device, cause, words, monkeypatch):
    dtype = torch.float64 if cause == "float64" else torch.bfloat16
    layer, x = layer_and_input("cpu" if cause == "on the CPU" else device, dtype=dtype)
    data = layer.weight.as_tensor()
    if cause == "columns":
        layer.weight = parameter(data.repeat(1, 2)[:, :144], "Q4_K")
    elif cause == "misaligned":
        layer.weight = parameter(torch.cat([data[0, :2], data.view(-1)])[2:].view(8, -1), "Q4_K")
    elif cause == "on the CPU":
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    expected = layer(x)
    watcher = FlopCounterMode(display=False) if cause == "watched" else contextlib.nullcontext()
    with enabled() as boost, watcher:
        assert torch.equal(layer(x), expected)
        assert (boost.calls("gguf"), boost.warnings) == (0, [])
        assert words in reason()


@pytest.mark.parametrize("fault", ["half a block", "a type that it lacks"])
def test_the_hosts_error_passes_through(device, fault):
    data = random_bytes("Q4_K", 1, 512, device)
    weight = parameter(data[:, :216], "Q4_K" if fault == "half a block" else "Q8_1")
    with pytest.raises((RuntimeError, KeyError)) as expected:
        host.dequantize_gguf_tensor(weight)
    with enabled() as boost, pytest.raises(expected.type) as found:
        host.dequantize_gguf_tensor(weight)
    assert (str(found.value), boost.warnings) == (str(expected.value), [])


@pytest.mark.parametrize("change", ["replaced", "other arithmetic", "added"])
def test_a_type_with_other_code_stays_stock_beside_the_rest(device, change, monkeypatch):
    layer, x = layer_and_input(device)
    other, _ = layer_and_input(device, "Q8_0")
    with enabled() as boost:
        if change == "replaced":  # Though we have seen the original, and this gives its bits.
            layer(x)
            same = functools.partial(host.dequantize_blocks_Q4_K)
            monkeypatch.setitem(host.dequantize_functions, TYPES.Q4_K, same)
        elif change == "added":
            monkeypatch.setitem(
                host.dequantize_functions, TYPES.MXFP4, lambda b, *_: b.repeat(1, 2)[:, :32]
            )
            layer.weight = parameter(random_bytes("MXFP4", 8, 256, device), "MXFP4")
        else:
            get_scale_min = host.get_scale_min
            monkeypatch.setattr(host, "get_scale_min", lambda s: get_scale_min(s)[::-1])
        before, output = boost.calls("gguf"), layer(x)
        assert boost.calls("gguf") == before
        assert change.replace("added", "does not know MXFP4") in reason()
        other(x)
        assert (boost.calls("gguf"), boost.warnings) == (before + 1, [])
    assert torch.equal(output, layer(x))


@pytest.mark.parametrize("tool", ["plain", "wrapt"])
def test_a_layer_calls_what_has_been_put_in_the_functions_place(device, tool, monkeypatch):
    layer, x = layer_and_input(device)
    expected, seen = layer(x), []

    def watch(function, _, args, kwargs):
        seen.append(function(*args))
        return seen[-1]

    with enabled() as boost, monkeypatch.context() as change:
        ours = host.dequantize_gguf_tensor
        plain = lambda tensor: watch(ours, None, (tensor,), {})  # noqa: E731
        theirs = plain if tool == "plain" else wrapt.FunctionWrapper(ours, watch)
        change.setattr(host, "dequantize_gguf_tensor", theirs)
        assert torch.equal(layer(x), expected)
        assert ([weight.dtype for weight in seen], boost.calls("gguf")) == ([torch.float16], 1)


def test_a_layer_that_does_more_keeps_its_code(device, monkeypatch):
    layer, x = layer_and_input(device)
    later = {}
    source = (
        "def f(self, inputs): return -inputs @ dequantize_gguf_tensor(self.weight).bfloat16().T"
    )
    exec(source, vars(host), later)
    monkeypatch.setattr(host.GGUFLinear, "forward_native", later["f"])
    expected = layer(x)
    with enabled() as boost:
        assert torch.equal(layer(x), expected)
        assert boost.calls("gguf") == 1


def compile_whole(layer, device):
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    if device == "cuda":
        return compiled, counter
    # With or without us, `aot_eager` may let the parameter's subclass spread to the output.
    return lambda x: torch.Tensor._make_subclass(torch.Tensor, compiled(x)), counter


def has_our_op(counter):
    return any("rocm_boost" in graph.code for graph in counter.graphs)


def test_compiled_code_is_left_to_the_compiler_unless_enabled(device):
    layer, x = layer_and_input(device)
    expected = layer(x)
    compiled, counter = compile_whole(layer, device)
    with boosted(arch="gfx1151", tuning="1") as boost:  # `tune` gives other ops a place in a graph.
        torch.testing.assert_close(compiled(x), expected, atol=0.05, rtol=0)
        assert (has_our_op(counter), boost.calls("gguf"), boost.warnings) == (False, 0, [])
        assert "left to the compiler" in reason()


def test_an_enabled_graph_runs_our_kernel_and_obeys_a_failure_and_the_kill_switch(
    device, monkeypatch
):
    layer, x = layer_and_input(device)
    layer.bias = None  # Inductor may add it in another way.
    expected = layer(x)
    compiled, counter = compile_whole(layer, device)
    with enabled() as boost:
        for _ in range(2):
            assert_same_bits(compiled(x), expected)
        assert (has_our_op(counter), counter.frame_count, boost.calls("gguf")) == (True, 1, 2)
        with monkeypatch.context() as fault:
            fault.setattr("rocm_boost.ops.gguf._launches", None)
            assert torch.equal(compiled(x), expected)
        assert (boost.calls("gguf"), len(boost.warnings)) == (2, 1)
    with enabled(disable="gguf") as boost:
        torch.testing.assert_close(compiled(x), expected, atol=0.05, rtol=0)
        assert boost.calls("gguf") == 0


@every_type
def test_a_trial_gets_finite_blocks_of_any_size(quant_type, monkeypatch):
    asked = []
    monkeypatch.setattr(trial, "run", lambda contest, call, **_: asked.append((contest, call)))
    layer, x = layer_and_input("cpu", quant_type, rows=256)
    with rocm_torch("gfx1151"), boosted():
        layer(x)
    ((contest, call),) = asked
    seeded = call.seeded({"values": 1000})
    assert contest.spec.shape == seeded.describe().shape == f"{quant_type} to bfloat16"
    weight = seeded.stock()
    assert (weight.shape, seeded.describe().unsupported) == ((4, 256), None)
    assert all(map(compare.is_informative, weight))
    assert contest.spec.resized("values", 2**40).values == 2**25


def test_no_trial_awaits_a_capture_that_the_stock_call_would_ruin():
    layer, x = layer_and_input("cpu", rows=256)
    with rocm_torch("gfx1151") as machine, boosted():
        machine.capturing = True
        layer(x)
        assert "cannot be captured" in reason()


@pytest.mark.gpu
def test_one_trial_finds_it_right_for_layers_of_any_shape(device, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # Keeps the card's lock to this test.
    layers = [layer_and_input(device, rows=rows) for rows in (32768, 20000)]
    expected = [layer(x) for layer, x in layers]
    with boosted(arch="gfx1151"):
        assert all(map(torch.equal, (layer(x) for layer, x in layers), expected))
    (result,) = ScriptedTrial.stored()
    assert result.ms(Candidate.of("gguf", {}))


@pytest.mark.gpu
def test_the_hosts_own_cuda_kernel_is_left_alone(device, monkeypatch):
    layer, x = layer_and_input(device)
    monkeypatch.setattr(host, "ops", object())
    monkeypatch.setattr(host.GGUFLinear, "forward_cuda", lambda self, inputs: "the host's")
    with enabled():
        assert layer(x) == "the host's"


@pytest.mark.gpu
def test_offsets_past_2_to_the_31(device):
    row = random_bytes("Q8_0", 1, 2**16, device)
    data = row.repeat(2**15 + 1, 1)
    data[-1] = row.roll(FORMATS["Q8_0"].nbytes)
    with enabled() as boost:
        weight = host.dequantize_gguf_tensor(parameter(data, "Q8_0"))
        assert boost.calls("gguf") == 1
    assert_same_bits(weight[-2:], stock(data[-2:], "Q8_0"))
