"""An SGLang program that runs its linear classes and a tiny Wan block, stock and boosted."""

import json
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.multimodal_gen.runtime import server_args
from sglang.multimodal_gen.runtime.distributed import parallel_state
from sglang.multimodal_gen.runtime.layers import linear
from sglang.multimodal_gen.runtime.managers.forward_context import set_forward_context
from sglang.multimodal_gen.runtime.models.dits import wanvideo
from sglang.multimodal_gen.runtime.platforms import AttentionBackendEnum

import rocm_boost
from rocm_boost.bench.workloads import reference

torch.manual_seed(0)
torch.set_grad_enabled(False)
with mock.patch.object(server_args.ServerArgs, "__post_init__"):
    arguments = server_args.ServerArgs(
        model_path="none", attention_backend="torch_sdpa", kv_gather_degree=1
    )
server_args.set_global_server_args(arguments)
store = f"file://{tempfile.mkdtemp()}/store"
torch.distributed.init_process_group("gloo", store, rank=0, world_size=1)
parallel_state.init_distributed_environment(distributed_init_method=store, backend="gloo")
parallel_state.initialize_model_parallel(sequence_parallel_degree=1, backend="gloo")


def filled(module):
    for parameter in module.parameters():
        parameter.normal_(std=0.1)
    return module.bfloat16()


def aiter_calls():
    module = sys.modules.get("aiter.tuned_gemm")
    found = list(module.tgemm.calls) if module else []
    if module:
        module.tgemm.calls.clear()
    return found


def error(actual, expected):
    return float((actual - expected).abs().max() / expected.abs().max())


x, text = torch.randn(2, 1, 12, 64).bfloat16()
report = {"imported_early": "aiter.tuned_gemm" in sys.modules}
for kind in (linear.ReplicatedLinear, linear.ColumnParallelLinear, linear.RowParallelLinear):
    layer = filled(kind(64, 48))
    report[kind.__name__] = [error(layer(x)[0], reference.project(layer, x)), len(aiter_calls())]

backends = {AttentionBackendEnum.TORCH_SDPA}
block = filled(
    wanvideo.WanTransformerBlock(
        64, 96, 2, cross_attn_norm=True, supported_attention_backends=backends
    )
)
block.fuse_qkv_weights()  # The fused projection is the one that goes by the imported name.
modulation, angles = torch.randn(1, 6, 64).bfloat16(), torch.randn(12, 16)
request = SimpleNamespace(sampling_params=SimpleNamespace(quality="lossless"))


def run_block():
    with set_forward_context(0, None, request):
        output = block(x, text, modulation, (angles.cos(), angles.sin()))
    return output, [call["n"] for call in aiter_calls()]


boosted, report["imported_after_activation"] = run_block()
rocm_boost.deactivate()
stock, report["deactivated"] = run_block()
rocm_boost.activate()
_, report["imported_before_activation"] = run_block()
report["block_error"] = error(boosted, stock)
print(json.dumps(report))
