"""attention-fallback: calls that torch cannot launch or fit finish, and the rest stay stock."""

import contextlib
import functools
import sys
from unittest import mock

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from rocm_boost.state import process
from tests.rig import sdpa_callers as hosts
from tests.rig.attention import (
    Graphs,
    assert_close,
    assert_same_gradients,
    compiled,
    error,
    faulty_kernel,
    fused_kernel,
    is_launch_check,
    kernel_that_does_not_launch,
    no_fused_kernel,
    peak_bytes,
    reference,
    tensors,
)
from tests.rig.boost import boosted
from tests.rig.rocm_torch import rocm_torch

FALLBACK = "attention-fallback"
MIB = 2**20
CALLERS = [hosts.dispatcher, hosts.direct, hosts.transformers]
EITHER_WAY = pytest.mark.parametrize("prepare", [lambda f: f, compiled], ids=["eager", "compiled"])
LONG = 1500
"""With 2 x 2 heads, the math kernel takes over 64 MiB for so many tokens."""


def padding(tokens):
    return (torch.arange(tokens) < torch.tensor([[tokens], [9]]))[:, None, None]


KINDS = {
    "plain": lambda tokens: ({}, {}),
    "masked": lambda tokens: ({}, {"attn_mask": padding(tokens)}),
    "causal, grouped": lambda tokens: (
        {"heads": 4, "kv_heads": 2},
        {"is_causal": True, "enable_gqa": True},
    ),
    "float32": lambda tokens: ({"dtype": torch.float32}, {}),
}
EVERY_KIND = pytest.mark.parametrize(
    ("kind", "call"), list(zip(KINDS, CALLERS + CALLERS[:1], strict=True))
)


@pytest.fixture(autouse=True)
def no_triton():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rocm_boost.installed.has_triton", lambda: False)
        patch.setitem(sys.modules, "rocm_boost.ops.attention", None)
        yield


@contextlib.contextmanager
def rdna2(free_bytes=48 * MIB, **kernel):
    with rocm_torch("gfx1030") as machine, no_fused_kernel(machine, **kernel):
        machine.free_bytes = free_bytes
        yield machine


def qwen3(dtype):
    torch.manual_seed(0)
    config = transformers.Qwen3Config(
        vocab_size=32,
        hidden_size=64,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        initializer_range=0.2,
    )
    model = transformers.Qwen3Model(config).bfloat16().to(dtype).requires_grad_(False)
    return lambda tokens: model(torch.arange(tokens)[None] % 32, use_cache=False)[0]


@pytest.mark.slow
def test_a_qwen3_layer_at_4096_tokens_runs_in_256_mib_without_a_fused_kernel():
    """Comfy-Org/ComfyUI#16160"""
    run, outputs = qwen3(torch.float32), []
    expected = qwen3(torch.float64)(4096)
    with rdna2(256 * MIB):
        with pytest.raises(torch.OutOfMemoryError):
            run(4096)
        with boosted() as boost:
            peak = peak_bytes(lambda: outputs.append(run(4096)))
    assert (boost.calls(FALLBACK), boost.warnings) == (1, [])
    assert peak < 128 * MIB
    assert_close(outputs[0], expected)


def test_a_qwen3_layer_runs_where_the_fused_kernel_does_not_launch():
    """ROCm/TheRock#7992"""
    run, expected = qwen3(torch.float32), qwen3(torch.float64)(30)
    with rocm_torch("gfx1201"), kernel_that_does_not_launch():
        with pytest.raises(RuntimeError, match="HIP error"):
            run(30)
        with boosted() as boost:
            assert_close(run(30), expected)
    (warning,) = boost.warnings
    assert "gfx1201 (RuntimeError: HIP error: invalid argument)" in warning


@EITHER_WAY
@EVERY_KIND
@pytest.mark.slow
def test_a_call_that_does_not_fit(kind, call, prepare):
    shape, options = KINDS[kind](LONG)
    inputs = tensors(16, queries=LONG, **shape)
    with rdna2():
        with pytest.raises(torch.OutOfMemoryError):
            call(*inputs, **options)
        with boosted() as boost:
            output = prepare(call)(*inputs, **options)
    assert (boost.calls(FALLBACK), boost.warnings) == (1, [])
    assert_close(output, reference(*inputs, **options))


@EITHER_WAY
@EVERY_KIND
def test_a_call_that_does_not_launch(kind, call, prepare):
    shape, options = KINDS[kind](20)
    inputs = tensors(16, **shape)
    with rocm_torch("gfx1201"), kernel_that_does_not_launch() as launched, boosted() as boost:
        output = prepare(call)(*inputs, **options)
    assert (boost.calls(FALLBACK), len(boost.warnings), launched) == (1, 1, [])
    assert_close(output, reference(*inputs, **options))


@EITHER_WAY
def test_training_where_the_kernel_does_not_launch(prepare):
    inputs = tensors(16, grad=True)
    with rocm_torch("gfx1201"), kernel_that_does_not_launch(), boosted():
        assert_same_gradients(prepare(hosts.direct)(*inputs), reference(*inputs), inputs)


@pytest.mark.slow
def test_training_keeps_no_score_matrix_that_does_not_fit():
    inputs, saved = tensors(16, queries=LONG, grad=True), []
    keep = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with rdna2(), boosted() as boost, keep:
        output = hosts.direct(*inputs)
    assert boost.calls(FALLBACK) == 1
    assert sum(tensor.numel() for tensor in saved) < LONG * LONG
    assert_same_gradients(output, reference(*inputs), inputs)


@pytest.mark.parametrize(("forward", "backward"), [(48, 1024), (1024, 80)])
@pytest.mark.slow
def test_checkpointing_repeats_a_call_the_same_way_whatever_changes_meanwhile(forward, backward):
    inputs = tensors(16, queries=LONG, grad=True)
    with rdna2(forward * MIB) as machine, boosted():
        output = checkpoint(hosts.direct, *inputs, use_reentrant=False)
        machine.free_bytes = backward * MIB
        process.dispatchers["diffusers.direct"].forget_plans()  # As the end of any trial does.
        assert_same_gradients(output, reference(*inputs), inputs)


def test_a_checkpointed_call_that_no_longer_fits_raises_torchs_own_error():
    inputs = tensors(16, queries=LONG, grad=True)
    with rdna2(1024 * MIB) as machine, boosted():
        output = checkpoint(hosts.direct, *inputs, use_reentrant=False)
        machine.free_bytes = 48 * MIB
        with pytest.raises(torch.OutOfMemoryError):
            output.sum().backward()


@pytest.mark.slow
def test_without_checkpointing_a_later_layer_runs_in_pieces_once_memory_is_short():
    inputs = tensors(16, queries=LONG, grad=True)
    with rdna2(1024 * MIB) as machine, boosted() as boost:
        first = hosts.direct(*inputs)
        machine.free_bytes = 48 * MIB
        output = first + hosts.direct(*inputs)
    assert boost.calls(FALLBACK) == 1
    assert_same_gradients(output, 2 * reference(*inputs), inputs)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("patch", [FALLBACK, "wide-heads"])
@pytest.mark.slow
def test_checkpointing_draws_the_same_dropout_twice(patch, reentrant):
    head_dim, machine = (16, rdna2()) if patch == FALLBACK else (264, rocm_torch("gfx1100"))
    query, key, value = tensors(head_dim, queries=2 * LONG, dtype=torch.float32, grad=True)
    call = functools.partial(hosts.direct, dropout_p=0.3)
    with machine as card, boosted() as boost:
        card.free_bytes = 48 * MIB
        output = checkpoint(call, query, key, value, use_reentrant=reentrant)
        card.free_bytes = 1024 * MIB
        output.backward(output.detach())
    assert boost.calls(patch) >= 1
    # The output is linear in the values, so these agree only if both passes dropped alike.
    assert torch.allclose((value.grad * value).sum(), output.square().sum(), rtol=1e-4)


def test_a_call_with_ample_room_asks_about_memory_once():
    inputs = tensors(16, queries=LONG)
    with rdna2(2**34), boosted(), mock.patch("torch.cuda.mem_get_info") as ask:
        ask.return_value = (2**34, 2**35)
        hosts.direct(*inputs)
        ask.reset_mock()
        hosts.direct(*inputs)
    assert ask.call_count == 0


@EITHER_WAY
def test_one_shape_is_stock_whenever_it_fits(prepare):
    inputs, counts, call = tensors(16, queries=LONG), [], prepare(hosts.direct)
    stock = hosts.direct(*inputs)
    with rdna2() as machine, boosted() as boost:
        for machine.free_bytes in (48 * MIB, 1024 * MIB, 48 * MIB):
            output = call(*inputs)
            counts.append((boost.calls(FALLBACK), torch.equal(output, stock)))
    assert counts == [(1, False), (1, True), (2, False)]


def test_a_call_that_was_expected_to_fit_and_does_not():
    inputs = tensors(16, queries=LONG)
    with rdna2(128 * MIB, bytes_per_score=40), boosted() as boost:
        assert_close(hosts.direct(*inputs), reference(*inputs))
    assert (boost.calls(FALLBACK), boost.warnings) == (1, [])


@pytest.mark.slow
def test_one_graph_serves_lengths_that_fit_and_lengths_that_do_not():
    call = compiled(hosts.direct, dynamic=True)
    with rdna2(), boosted() as boost:
        for tokens, stance in ((20, "default"), (LONG, "fail_on_recompile")):
            inputs = tensors(16, queries=tokens)
            with torch.compiler.set_stance(stance):
                assert_close(call(*inputs), reference(*inputs))
    assert boost.calls(FALLBACK) == 1


def test_compiled_code_keeps_the_programs_choice_of_the_math_kernel():
    """SGLang makes that choice to keep its VAEs from a faulty kernel."""

    def on_math(*inputs):
        with sdpa_kernel(SDPBackend.MATH):
            return hosts.direct(*inputs)

    inputs = tensors(384)
    with rocm_torch("gfx942"), faulty_kernel(), boosted():
        assert_close(compiled(on_math, dynamic=True)(*inputs), reference(*inputs))


@EITHER_WAY
@pytest.mark.parametrize("tokens", [20, LONG])
@pytest.mark.slow
def test_the_output_is_contiguous_like_the_math_kernels(tokens, prepare):
    def flat(*inputs):
        with sdpa_kernel(SDPBackend.MATH):
            return hosts.direct(*inputs).view(4, -1, 16)

    inputs = tensors(16, queries=tokens)
    with rdna2(), boosted():
        output = (compiled(flat, dynamic=True) if prepare is compiled else flat)(*inputs)
    assert_close(output, reference(*inputs).flatten(0, 1))


def every_shape_is_fused(_machine):
    """As on an Instinct card. The CPU's kernel wants values as wide as the keys."""
    return mock.patch("torch._fused_sdp_choice", return_value=int(SDPBackend.EFFICIENT_ATTENTION))


@pytest.mark.parametrize(
    ("kernel", "queries", "value_dim"),
    [(every_shape_is_fused, 20, 16), (every_shape_is_fused, 20, 8), (no_fused_kernel, 1, 16)],
    ids=["fused", "narrow values", "a decode step"],
)
@pytest.mark.slow
def test_a_graph_that_cannot_run_out_holds_no_op_of_ours(kernel, queries, value_dim):
    query, key, value = tensors(16, queries=queries, keys=30)
    graphs = Graphs()
    with rocm_torch("gfx942") as machine, kernel(machine), boosted():
        compiled(hosts.direct, backend=graphs, dynamic=True)(query, key, value[..., :value_dim])
    assert "scaled_dot_product_attention" in str(graphs)
    assert "rocm_boost" not in str(graphs)


def test_a_fused_kernel_needs_no_room_for_scores():
    inputs = tensors(16, queries=LONG)
    stock = hosts.direct(*inputs)
    with rocm_torch("gfx942") as machine, boosted() as boost:
        machine.free_bytes = 8 * MIB
        assert torch.equal(hosts.direct(*inputs), stock)
    assert boost.calls(FALLBACK) == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_check_runs_in_the_programs_own_dtype(dtype):
    def missing(query):
        if query.dtype == dtype:
            raise RuntimeError("HIP error: invalid argument")

    inputs = tensors(16, dtype=dtype)
    with rocm_torch("gfx1201"), fused_kernel(missing), boosted():
        assert_close(hosts.direct(*inputs), reference(*inputs))


@pytest.mark.parametrize("card", ["gfx906", "gfx942", "gfx1100", "gfx1250", "gfx1310"])
def test_every_amd_card_has_it_and_the_kill_switch_works(card):
    inputs = tensors(16)
    with rocm_torch(card), kernel_that_does_not_launch():
        with boosted():
            assert_close(hosts.direct(*inputs), reference(*inputs))
        with boosted(disable=FALLBACK), pytest.raises(RuntimeError, match="HIP error"):
            hosts.direct(*inputs).abs()


def test_a_healthy_card_pays_for_one_small_check_that_the_program_cannot_see():
    checks, state = [], torch.get_rng_state()

    def spy(query):
        if is_launch_check():
            checks.append(query.numel())

    with rocm_torch("gfx1201"), fused_kernel(spy), boosted() as boost:
        assert checks == []
        for tokens, call in enumerate([*CALLERS, compiled(hosts.direct)], 20):
            call(*tensors(16, queries=tokens))
    assert (len(checks), boost.calls(FALLBACK), boost.warnings) == (1, 0, [])
    assert checks[0] <= 2**14
    assert torch.equal(torch.get_rng_state(), state)


def test_the_check_waits_until_graph_capture_is_over():
    checks = []
    spy = fused_kernel(lambda _: checks.append(is_launch_check()))
    with rocm_torch("gfx1201") as machine, spy, boosted():
        machine.capturing = True
        hosts.direct(*tensors(16))
        assert checks == [False]
        machine.capturing = False
        hosts.direct(*tensors(16, queries=9))
    assert checks == [False, True, False]


def test_a_full_card_is_not_taken_for_a_broken_one():
    def full(_):
        if is_launch_check():
            raise torch.OutOfMemoryError("HIP out of memory")

    with rocm_torch("gfx1201"), fused_kernel(full), boosted() as boost:
        hosts.direct(*tensors(16))
    assert (boost.calls(FALLBACK), boost.warnings) == (0, [])


def test_only_the_broken_card_of_two_falls_back():
    def on_the_second(query):
        if machine.tensors_on == 1:
            raise RuntimeError("HIP error: invalid argument")

    counts = []
    with (
        rocm_torch("gfx1100", "gfx1201") as machine,
        fused_kernel(on_the_second),
        boosted() as boost,
    ):
        for machine.tensors_on in (0, 1, 0):
            assert error(hosts.direct(*tensors(16)), reference(*tensors(16))) < 0.01
            counts.append(boost.calls(FALLBACK))
    assert counts == [0, 1, 1]


def test_a_programs_own_sdpa_is_still_called_where_the_kernel_does_not_launch():
    inputs, sdpa = tensors(16), torch.nn.functional.scaled_dot_product_attention
    hook = mock.patch("torch.nn.functional.scaled_dot_product_attention", wraps=sdpa)
    with rocm_torch("gfx1201"), kernel_that_does_not_launch(), boosted(), hook as spy:
        assert_close(hosts.direct(*inputs), reference(*inputs))
    assert spy.call_count == 1
