"""vLLM's own model, cache and attention backend on the CPU, fed one step at a time."""

import contextlib
import tempfile
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.platforms import current_platform
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.attention.ops.paged_attn import PagedAttention
from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash
from vllm.v1.core import kv_cache_planning
from vllm.v1.worker.gpu import attn_utils

CPU = torch.device("cpu")
MAX_TOKENS = 32
CACHE_BYTES = 2**24


@contextlib.contextmanager
def without_a_gpu():
    """vLLM's Triton writer stands in for its HIP one, and its attention ops are called directly."""
    with (
        # vLLM looks this op up, but never calls it.
        mock.patch.object(torch.ops._C, "silu_and_mul", None, create=True),
        mock.patch.object(type(current_platform), "opaque_attention_op", return_value=False),
        mock.patch.object(
            PagedAttention,
            "write_to_paged_cache",
            lambda *arguments: triton_reshape_and_cache_flash(*arguments[:8]),
        ),
        mock.patch.multiple(
            torch.accelerator, empty_cache=lambda: None, max_memory_allocated=lambda: 0
        ),
        torch.inference_mode(),
    ):
        yield


class Model:
    def __init__(self, folder, backend, dtype):
        self.config = EngineArgs(
            str(folder),
            dtype=dtype,
            skip_tokenizer_init=True,
            max_model_len=MAX_TOKENS,
            max_num_seqs=1,
            enforce_eager=True,
            attention_backend=backend,
            compilation_config={"custom_ops": ["none"]},
            kernel_config={
                "ir_op_priority": {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]}
            },
        ).create_engine_config()
        self.config.device_config.device = CPU
        with set_current_vllm_config(self.config):
            if not torch.distributed.is_initialized():
                store = f"file://{tempfile.mkdtemp()}/store"
                init_distributed_environment(1, 0, store, 0, backend="gloo")
                initialize_model_parallel()
            self.model = get_model(vllm_config=self.config)
            current_platform.update_block_size_for_backend(self.config)
            self._allocate_cache()

    def _allocate_cache(self):
        config, layers = self.config, self.config.compilation_config.static_forward_context
        needs = attn_utils.get_kv_cache_layer_configs(config)
        backends = list({layer.get_attn_backend() for layer in layers.values()})
        layouts = [layout.name for layout in get_supported_kv_cache_layouts(backends)]
        layout = resolve_kv_cache_layout(config, [layouts], list(needs.values()))
        groups = kv_cache_planning.get_global_kv_cache_groups(config, [needs])
        (plan,) = kv_cache_planning.get_kv_cache_configs(config, [needs], [CACHE_BYTES], groups)
        plan.kv_cache_layout = layout.name
        self.plan = plan
        self.groups, _, page_sizes = attn_utils.init_attn_backend(plan, config, CPU)
        self.caches = attn_utils.init_kv_cache(layers, plan, CPU, page_sizes, config)
        (self.page_size,) = page_sizes

    def log_probabilities(self, tokens, steps):
        """After each of one sequence's tokens. Each step takes so many more of them."""
        for cache in self.caches.values():
            cache.zero_()
        last = self.plan.num_blocks - 1
        table = torch.arange(last, 0, -1, dtype=torch.int32)[: -(-MAX_TOKENS // self.page_size)]
        spans = torch.arange(len(tokens)).split(list(steps))
        logits = [self._forward(tokens[span], span, table) for span in spans]
        return torch.cat(logits).float().log_softmax(-1)

    def _forward(self, tokens, positions, table):
        size, count, length = self.page_size, len(tokens), int(positions[-1]) + 1
        slots = (table[positions // size] * size + positions % size)[None]
        starts, lengths = table.new_tensor([0, count]), table.new_tensor([length])
        metadata = attn_utils.build_attn_metadata(
            self.groups,
            num_reqs=1,
            num_tokens=count,
            query_start_loc_gpu=starts,
            query_start_loc_cpu=starts,
            max_query_len=count,
            seq_lens=lengths,
            max_seq_len=length,
            block_tables=[table[None]],
            slot_mappings=slots,
            kv_cache_config=self.plan,
            seq_lens_cpu_upper_bound=lengths,
        )
        by_layer = attn_utils.build_slot_mappings_by_layer(slots, self.plan)
        with set_forward_context(metadata, self.config, count, slot_mapping=by_layer):
            hidden = self.model(input_ids=tokens, positions=positions)
        return self.model.compute_logits(hidden)
