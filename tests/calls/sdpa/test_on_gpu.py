"""What only a GPU can show: its allocator's peaks, graph capture, and Inductor's real output."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from rocm_boost.bench.workloads.diffusers import qwen_attention
from rocm_boost.bench.workloads.inputs import Inputs
from rocm_boost.state import process
from rocm_boost.tuning import conditions
from tests.rig import sdpa_callers as hosts
from tests.rig.attention import assert_close, reference, tensors
from tests.rig.boost import boosted

pytestmark = pytest.mark.gpu

KERNEL = "attention-kernel"
MIB = 2**20


def with_peak(function):
    """The output, and the most memory held beyond it and what was there before."""
    function()  # Libraries make their workspaces at first use.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    output = function()
    return output, torch.cuda.max_memory_allocated() - before - output.nbytes


def assert_ends_are_right(output, query, key, value):
    for part in (slice(None, 64), slice(-64, None)):
        assert_close(output[:, :, part], reference(query[:, :, part], key, value))


def test_the_repair_of_a_2048_pixel_decode_takes_under_a_gibibyte(device):
    inputs = tensors(512, queries=65536, batch=1, heads=1, device=device)
    with boosted(arch="gfx1151", disable="trial") as boost:
        output, extra = with_peak(lambda: hosts.direct(*inputs))
    assert boost.calls("wide-heads") == 2
    assert extra < 1024 * MIB
    assert_ends_are_right(output, *inputs)


def test_chunking_holds_one_chunk_more_and_the_layers_peak_does_not_rise(device):
    inputs = tensors(128, queries=9216, keys=9472, batch=1, heads=32, device=device)
    layer = qwen_attention(Inputs(device, torch.bfloat16), tokens=9216, prefix=256)
    _, stock_extra = with_peak(lambda: hosts.dispatcher(*inputs))
    _, stock_layer_extra = with_peak(layer.run)
    with boosted(arch="gfx1151", disable="trial") as boost:
        output, extra = with_peak(lambda: hosts.dispatcher(*inputs))
        _, layer_extra = with_peak(layer.run)
    assert boost.calls("chunking") == 4
    assert extra < stock_extra + output.nbytes / 2  # Concatenating would add a whole output.
    assert layer_extra <= stock_layer_extra + 2 * MIB  # The allocator rounds its blocks up.
    assert_ends_are_right(output, *inputs)


def test_our_kernel_is_captured_once_it_has_run_and_never_before(device):
    inputs = tensors(72, queries=300, batch=1, device=device)
    with boosted(arch="gfx1151", disable="trial"):
        hosts.dispatcher(*inputs)  # A capture cannot start the BLAS library.
    captures = []
    with boosted(arch="gfx1151", enable=KERNEL, disable="trial") as boost:
        for calls in (0, 2):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                captures.append((graph, hosts.dispatcher(*inputs)))
            assert boost.calls(KERNEL) == calls
            hosts.dispatcher(*inputs)
    assert boost.warnings == []
    for graph, output in captures:
        inputs[2].normal_()
        graph.replay()
        assert_close(output, reference(*inputs))


def test_our_kernel_runs_in_inductors_code_for_every_length(device):
    call = torch.compile(hosts.dispatcher, fullgraph=True, dynamic=True)
    with boosted(arch="gfx1151", enable=KERNEL, disable="trial") as boost:
        for tokens, stance in ((300, "default"), (517, "fail_on_recompile")):
            inputs = tensors(72, queries=tokens, batch=1, device=device)
            with torch.compiler.set_stance(stance):
                assert_close(call(*inputs), reference(*inputs))
    assert (boost.calls(KERNEL), boost.warnings) == (2, [])


def test_our_kernel_needs_linear_memory_where_torch_would_use_its_math_kernel(device):
    tokens = 8192
    inputs = tensors(72, queries=tokens, batch=1, device=device)
    with sdpa_kernel(SDPBackend.MATH):
        _, stock_extra = with_peak(lambda: hosts.dispatcher(*inputs))
        with boosted(enable=KERNEL, disable="trial") as boost:
            output, extra = with_peak(lambda: hosts.dispatcher(*inputs))
    assert boost.calls(KERNEL) == 2
    assert stock_extra > 4 * tokens**2
    assert extra < output.nbytes + 2 * MIB
    assert_ends_are_right(output, *inputs)


@pytest.mark.parametrize("prepare", [lambda f: f, torch.compile], ids=["eager", "inductor"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_masked_call_too_large_for_any_card_runs_in_pieces(dtype, prepare, device):
    tokens = 2**17
    inputs = tensors(32, queries=tokens, batch=1, heads=4, dtype=dtype, device=device)
    seen = torch.arange(tokens, device=device)[None, None, None] < tokens - 9
    with sdpa_kernel(SDPBackend.MATH):
        with pytest.raises(torch.OutOfMemoryError):
            hosts.direct(*inputs, attn_mask=seen)
        with boosted(arch="gfx1030") as boost:
            call = prepare(hosts.direct)
            output, extra = with_peak(lambda: call(*inputs, attn_mask=seen))
    assert (boost.calls("attention-fallback"), boost.warnings) == (2, [])
    assert extra < 1024 * MIB
    assert_ends_are_right(output, inputs[0], *(tensor[:, :, :-9] for tensor in inputs[1:]))


def test_the_fallback_keeps_within_a_programs_own_memory_limit(device):
    inputs = tensors(128, queries=4096, batch=1, heads=32, device=device)
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 256 * MIB
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        with boosted(arch="gfx1030") as boost, sdpa_kernel(SDPBackend.MATH):
            output = hosts.transformers(*inputs)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert (boost.calls("attention-fallback"), boost.warnings) == (1, [])
    assert_ends_are_right(output, *inputs)


def test_a_healthy_card_passes_the_launch_check_and_stays_stock(device):
    inputs = tensors(64, queries=4096, device=device)
    stock = hosts.direct(*inputs)
    with boosted(arch="gfx942") as boost:
        assert torch.equal(hosts.direct(*inputs), stock)
        assert list(process.launch_failures.values()) == [{}]
    assert (boost.calls("attention-fallback"), boost.warnings) == (0, [])


def test_our_kernel_serves_the_vision_tower_that_vllm_profiles(device):
    """vllm-project/vllm#27706"""
    from vllm.v1.attention.ops.vit_attn_wrappers import torch_sdpa_wrapper

    inputs = tensors(72, queries=65536, batch=1, heads=16, device=device)
    hosts.direct(*tensors(8, dtype=torch.float64, device=device))  # Starts the BLAS library.
    bounds = torch.tensor([0, 65536])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with boosted(arch="gfx1151") as boost, conditions.paused("vLLM is profiling memory"):
        output = torch_sdpa_wrapper(*(t.transpose(1, 2) for t in inputs), None, bounds)
    assert boost.calls(KERNEL) == 1
    assert torch.cuda.max_memory_allocated() - before < 3 * output.nbytes
    assert_ends_are_right(output.transpose(1, 2), *inputs)
