"""vLLM's fused MoE and block-FP8 GEMM: whole layers, and what reaches their Triton kernels."""

import contextlib
import importlib
from unittest import mock

import torch
import torch.nn.functional as F

from rocm_boost.bench import workloads
from rocm_boost.bench.workloads import vllm_moe
from rocm_boost.bench.workloads.inputs import Inputs
from rocm_boost.hosts.vllm.block_fp8 import SITE as BLOCK_FP8
from rocm_boost.hosts.vllm.moe import FUSED_MOE

NAME = "moe-tile"
SMALL = {"experts": 4, "top_k": 2, "hidden": 128, "width": 16}
SCHEMES = {
    "16-bit": {},
    "int4": {"weights": "int4", "group_size": 32},
    "int4-zeros": {"weights": "int4", "group_size": 128, "zero_points": True},
    "fp8-blocks": {"weights": "fp8", "group_size": 128},
    "fp8-rows": {"weights": "fp8"},
}

fused_moe, fp8_utils = (importlib.import_module(site.modules[0]) for site in (FUSED_MOE, BLOCK_FP8))
KERNELS = (
    fused_moe.fused_moe_kernel,
    fused_moe.fused_moe_kernel_gptq_awq,
    fp8_utils._w8a8_triton_block_scaled_mm,
)


def experts(device="cpu", dtype="bfloat16", **shape):
    return workloads.build("vllm_moe:experts", device, dtype, **SMALL | shape)


def dense(device="cpu", dtype="bfloat16", **shape):
    return workloads.build("vllm_moe:block_fp8", device, dtype, **{"n": 40, "k": 256} | shape)


@contextlib.contextmanager
def running(replacement):
    """`replacement(kernel, launch, run)` gets each launch, as its arguments by name."""

    def hooked(kernel):
        real = kernel.run

        def run(*args, grid, warmup, **kwargs):
            launch = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
            replacement(kernel, launch, lambda: real(*args, grid=grid, warmup=warmup, **kwargs))

        return mock.patch.object(kernel, "run", run)

    with contextlib.ExitStack() as stack:
        for kernel in KERNELS:
            stack.enter_context(hooked(kernel))
        yield


def tile_of(launch):
    return (*(launch[f"BLOCK_SIZE_{side}"] for side in "MNK"), launch.get("num_warps", 4))


@contextlib.contextmanager
def watching(*, execute=True):
    """Yield a list of the tiles that are launched, as (rows, columns, depth, warps)."""
    seen = []

    def record(_, launch, run):
        seen.append(tile_of(launch))
        if execute:
            run()

    with running(record):
        yield seen


def dry_tile(call):
    with watching(execute=False) as seen:
        call()
    (tile,) = seen
    return tile


def dealt(chosen, block, expert_map=None):
    """A list of (expert, rows) for each block. The rows are padded with their count."""
    owners = chosen.flatten().tolist()
    if expert_map is not None:
        owners = [int(expert_map[owner]) for owner in owners]
    blocks = []
    for expert in sorted(set(owners) - {-1}):
        rows = [row for row, owner in enumerate(owners) if owner == expert]
        rows += [len(owners)] * (-len(rows) % block)
        blocks += [(expert, rows[i : i + block]) for i in range(0, len(rows), block)]
    return blocks


def blocks_of(rows, owners, length, block):
    """The reverse: from the three tensors that the kernel reads."""
    used = rows[: int(length)].view(-1, block).tolist()
    return list(zip(owners[: len(used)].tolist(), used, strict=True))


def _align(chosen, _experts, block, rows, owners, length, expert_map=None, *_):
    blocks = dealt(chosen, block, expert_map)
    # Past their length, these buffers may hold anything.
    rows.zero_()[: len(blocks) * block] = torch.tensor([row for _, b in blocks for row in b])
    owners.zero_()[: len(blocks)] = torch.tensor([expert for expert, _ in blocks])
    length.fill_(len(blocks) * block)


def _silu_and_mul(output, x):
    gate, up = x.chunk(2, -1)
    return output.copy_(F.silu(gate) * up)


@contextlib.contextmanager
def compiled_ops():
    """Stand-ins for the three of vLLM's compiled ops that a layer calls."""
    ops = {"moe_align_block_size": _align, "moe_sum": lambda x, out, *_: out.copy_(x.sum(1))}
    with (
        mock.patch.multiple("vllm._custom_ops", **ops),
        mock.patch.object(torch.ops._C, "silu_and_mul", _silu_and_mul, create=True),
    ):
        yield


class Layer:
    """A gated MoE layer of 8 experts. With `is_sharded`, this rank holds every other one."""

    def __init__(self, device, tokens, *, is_int4=False, is_sharded=False):
        inputs, hidden, width = Inputs(device, torch.bfloat16), 96, 32
        self.x = inputs.normal(tokens, hidden)
        self.shares, self.chosen = inputs.normal(tokens, 8).float().softmax(1).topk(2)
        self.held = range(0, 8, 2 if is_sharded else 1)
        places = [self.held.index(each) if each in self.held else -1 for each in range(8)]
        self.expert_map = inputs.integers(places) if is_sharded else None
        shapes = [(len(self.held), 2 * width, hidden), (len(self.held), hidden, width)]
        if is_int4:
            self.w1, self.w2 = (vllm_moe._int4(inputs, *s, 32, zero_points=True) for s in shapes)
            self.options = {"use_int4_w4a16": True, "block_shape": [0, 32]}
            for name, weights in (("w1", self.w1), ("w2", self.w2)):
                self.options |= {f"{name}_scale": weights.scales, f"{name}_zp": weights.zeros}
        else:
            self.w1, self.w2 = (vllm_moe._plain(inputs, *shape) for shape in shapes)
            self.options = {}

    def run(self):
        tensors = (self.x, self.w1.values, self.w2.values, self.shares, self.chosen.int())
        sharding = {"global_num_experts": 8, "expert_map": self.expert_map}
        with compiled_ops():
            return fused_moe.fused_experts_impl(*tensors, **sharding, **self.options)

    def reference(self):
        x = self.x.double()
        total = torch.zeros_like(x)
        for place, expert in enumerate(self.held):
            gate, up = (x @ self.w1.exact(place).T).chunk(2, -1)
            share = (self.shares * (self.chosen == expert)).sum(1, keepdim=True)
            total += share * (F.silu(gate) * up) @ self.w2.exact(place).T
        return total
