"""A float64 reference, a spy on torch's fused kernel, and a count of allocations."""

import contextlib
import functools
import itertools
import math
import threading
import warnings

import torch
from torch.nn.attention import SDPBackend
from torch.profiler import ProfilerActivity, profile

FUSED = "_scaled_dot_product_flash_attention_for_cpu"
TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5, torch.float64: 1e-12}


def tensors(
    head_dim,
    *,
    queries=20,
    keys=None,
    heads=2,
    kv_heads=None,
    batch=2,
    dtype=torch.bfloat16,
    device="cpu",
    grad=False,
):
    """Query, key and value as hosts make them: head-major views of token-major memory."""
    generator = torch.Generator().manual_seed(queries)
    key_shape = (batch, keys or queries, kv_heads or heads, head_dim)
    shapes = ((batch, queries, heads, head_dim), key_shape, key_shape)
    made = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
    return [tensor.transpose(1, 2).requires_grad_(grad) for tensor in made]


def reference(query, key, value, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    query, key, value = query.double(), key.double(), value.double()
    if enable_gqa:
        owner = torch.arange(query.size(-3), device=key.device) * key.size(-3) // query.size(-3)
        key, value = key[..., owner, :, :], value[..., owner, :, :]
    scores = torch.einsum("...qd,...kd->...qk", query, key)
    scores = scores * (query.size(-1) ** -0.5 if scale is None else scale)
    seen = torch.ones_like(scores, dtype=torch.bool)
    if is_causal:
        seen = seen.tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        seen = seen & attn_mask
    elif attn_mask is not None:
        seen = seen & (attn_mask > -math.inf)
        scores = scores + attn_mask
    return (scores.where(seen, -1e300).softmax(-1) * seen) @ value


def error(output, expected):
    expected = expected.detach().double()
    return float((output.detach().double() - expected).norm() / expected.norm().clamp(min=1e-300))


def assert_close(output, expected, slack=1):
    __tracebackhide__ = True
    assert output.shape == expected.shape
    assert error(output, expected) <= slack * TOLERANCE[output.dtype]


def gradients(output, inputs):
    generator = torch.Generator().manual_seed(1)
    weights = torch.randn(output.shape, generator=generator).bfloat16().to(output)
    return torch.autograd.grad(output, inputs, weights)


def assert_same_gradients(output, expected, inputs):
    pairs = zip(gradients(output, inputs), gradients(expected, inputs), strict=True)
    for found, wanted in pairs:
        assert_close(found, wanted)


def is_launch_check():
    return threading.current_thread().name.startswith("rocm-boost")


@contextlib.contextmanager
def _overriding(kernels):
    """Replaces CPU kernels by name. Each replacement gets the real one as its first argument."""

    def bound(kernel, name):
        real = torch.library.get_kernel(f"aten::{name}", "CPU")
        return lambda keys, *a, **k: kernel(functools.partial(real.call_boxed, keys), *a, **k)

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That a kernel is being overridden.
            for name, kernel in kernels.items():
                library.impl(name, bound(kernel, name), "CPU", with_keyset=True)
        yield


@contextlib.contextmanager
def fused_kernel(replacement=None):
    """Yields each query that reaches torch's fused CPU kernel, whoever calls it and however.

    `replacement(query)` may return an output in the kernel's place, or raise. Only it sees the
    package's own check that the kernel launches.
    """
    queries = []

    def kernel(real, query, *args, **kwargs):
        if not is_launch_check():
            queries.append(query)
        if replacement and (output := replacement(query)) is not None:
            batch, heads, tokens, _ = query.shape
            return output, torch.zeros(batch, tokens, heads).transpose(1, 2)
        return real(query, *args, **kwargs)

    with _overriding({FUSED: kernel}):
        yield queries


@contextlib.contextmanager
def kernel_that_does_not_launch():
    """As on some gfx1201 builds: the thread's next operation raises, and not SDPA itself."""
    thread = threading.local()

    def launch(query):
        garbage = torch.full_like(query, math.nan)
        thread.has_error = True
        return garbage

    def next_operation(real, *args, **kwargs):
        if vars(thread).pop("has_error", False):
            raise RuntimeError("HIP error: invalid argument\nCompile with `TORCH_USE_HIP_DSA`.")
        return real(*args, **kwargs)

    operations = dict.fromkeys(("abs", "mm", "addmm", "bmm"), next_operation)
    with fused_kernel(launch) as queries, _overriding(operations):
        yield queries


def no_fused_kernel(machine, bytes_per_score=8):
    """As on RDNA 2: torch's choice is its math kernel, whose scores must fit in the free memory."""

    def math_kernel(real, query, key, *args, **kwargs):
        if bytes_per_score * math.prod(query.shape[:-1]) * key.size(-2) > machine.free_bytes:
            raise torch.OutOfMemoryError("HIP out of memory")
        return real(query, key, *args, **kwargs)

    choice = int(SDPBackend.MATH)
    return _overriding({"_fused_sdp_choice": lambda *_, **__: choice, FUSED: math_kernel})


def faulty_kernel():
    """The fused kernel of a gfx1151: NaN for 16-bit heads of 72, and for heads above 256."""

    def fault(query):
        broken = query.size(-1) > 256 or (query.size(-1) == 72 and query.element_size() == 2)
        return torch.full_like(query, math.nan) if broken else None

    return fused_kernel(fault)


def rows(queries):
    return [query.size(2) for query in queries]


def peak_bytes(function):
    """The most CPU memory held at once. The profiler, unlike a torch mode, changes no route."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def compiled(function, **options):
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True, **options})


class Graphs(list):
    """A compiler backend that keeps the operations of each graph that Dynamo hands it."""

    def __call__(self, graph, inputs):
        self.append([node.target for node in graph.graph.nodes if node.op.startswith("call")])
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
