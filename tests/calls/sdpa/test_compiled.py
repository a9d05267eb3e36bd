"""What is particular to `torch.compile`: lengths, Inductor's fusion, and our custom op."""

from unittest import mock

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._inductor.compile_fx import compile_fx

from rocm_boost.ops.unfused import unfused_attention
from tests.rig import sdpa_callers as hosts
from tests.rig.attention import (
    assert_close,
    assert_same_gradients,
    compiled,
    reference,
    tensors,
)
from tests.rig.boost import boosted

pytestmark = pytest.mark.usefixtures("faulty")


@pytest.mark.parametrize(
    ("call", "causal", "grad"),
    [
        (hosts.dispatcher, False, False),
        (hosts.transformers, True, False),
        (hosts.direct, True, True),
    ],
)
@pytest.mark.slow
def test_a_new_length_or_batch_does_not_recompile(call, causal, grad):
    function = compiled(call, dynamic=True)
    with boosted(arch="gfx1151") as boost:
        for batch, tokens in [(3, 20), (3, 33), (4, 600)]:
            inputs = tensors(72, queries=tokens, batch=batch, grad=grad)
            padding = None if causal else (torch.arange(tokens) > 2).expand(batch, 1, 1, -1)
            options = {"attn_mask": padding, "is_causal": causal, "scale": 0.2}
            with torch.compiler.set_stance("default" if tokens == 20 else "fail_on_recompile"):
                assert_close(function(*inputs, **options), reference(*inputs, **options))
    assert boost.warnings == []
    assert boost.calls("vision-attention") == (0 if grad else 3)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
def test_inductor_does_not_fuse_the_written_out_form_again(faulty):
    def inductors_passes(graph, inputs):
        """All of Inductor's rewriting up to code generation, which takes a C++ compiler."""
        return compile_fx(graph, inputs, inner_compile=lambda g, *_, **__: make_boxed_func(g))

    def naive(query, key, value):
        return (query @ key.transpose(-2, -1)).div(72**0.5).softmax(-1) @ value

    def fused_calls(function, inputs):
        faulty.clear()
        output = compiled(function, backend=inductors_passes)(*inputs)
        return len(faulty), output

    inputs = [t.contiguous().requires_grad_() for t in tensors(72)]
    with torch._functorch.config.patch(enable_autograd_cache=False):
        with torch.no_grad():
            assert fused_calls(naive, inputs)[0] == 1
            assert fused_calls(unfused_attention, inputs)[0] == 0
        with boosted(arch="gfx1151"):
            count, output = fused_calls(hosts.dispatcher, inputs)
            assert count == 0
            assert_same_gradients(output, reference(*inputs), inputs)
            # A repair that has to be one whole SDPA call must stay on the math backend.
            with torch.overrides.BaseTorchFunctionMode(), torch.no_grad():
                assert fused_calls(hosts.direct, inputs)[0] == 0


@pytest.mark.parametrize("layout", [lambda t: t, torch.Tensor.contiguous, lambda t: t[0, :, ::2]])
@pytest.mark.parametrize("arch", ["gfx1151", "gfx942"])
def test_the_custom_op_keeps_its_promises_whoever_takes_the_call(arch, layout):
    inputs = map(layout, tensors(72, dtype=torch.bfloat16 if arch == "gfx1151" else torch.float32))
    with boosted(arch=arch):
        torch.library.opcheck(
            torch.ops.rocm_boost.routed_attention,
            (*inputs, None, False, None, False, "diffusers.direct"),
            test_utils=("test_schema", "test_faketensor"),
        )


def test_a_default_device_does_not_take_the_call_out_of_the_custom_op():
    inputs = tensors(72)
    with boosted(arch="gfx1151") as boost, torch.device("cpu"):
        assert_close(compiled(hosts.dispatcher)(*inputs), reference(*inputs))
    assert boost.calls("vision-attention") == 1


def test_compile_is_not_mistaken_for_export_where_dynamo_confuses_them():
    from torch._dynamo.variables.torch import TorchInGraphFunctionVariable

    def always(self, tx):
        return torch._dynamo.variables.ConstantVariable.create(True)

    handlers = TorchInGraphFunctionVariable._get_handlers()
    with mock.patch.dict(handlers, {torch.compiler.is_exporting: always}):
        assert compiled(lambda x: (x + 1, torch.compiler.is_exporting()))(torch.ones(1))[1]
        with boosted(arch="gfx1151") as boost:
            compiled(hosts.dispatcher)(*tensors(72))
    assert boost.calls("vision-attention") == 1


def test_undoing_the_patches_reaches_code_that_was_compiled_under_them():
    inputs = tensors(72)
    functions = [compiled(call) for call in (hosts.dispatcher, hosts.direct, hosts.transformers)]
    with boosted(arch="gfx1151"):
        assert all(function(*inputs).isfinite().all() for function in functions)
    assert all(function(*inputs).isnan().all() for function in functions)
