"""The paged kernels' error against float64 is at most twice that of vLLM's own."""

import pytest
import torch
from vllm.platforms import rocm
from vllm.v1.attention.ops.chunked_prefill_paged_decode import chunked_prefill_paged_decode
from vllm.v1.attention.ops.triton_unified_attention import unified_attention

from rocm_boost.ops.paged_attention import paged_attention
from tests.rig.paged import PagedProblem

SEGMENTS = 16
LLAMA_HEADS = {"heads": 32, "kv_heads": 8}
FEW_HEADS = {"heads": 8, "kv_heads": 2}


def rocm_attn(problem, given):
    out, one = torch.zeros_like(problem.query), problem.query.new_ones((), dtype=torch.float32)
    chunked_prefill_paged_decode(
        query=given["query"],
        key=given["new_keys"],
        value=given["new_values"],
        output=out,
        kv_cache_dtype="auto",
        key_cache=given["key_cache"],
        value_cache=given["value_cache"],
        block_table=given["page_table"],
        query_start_loc=given["starts"],
        seq_lens=given["lengths"],
        max_seq_len=int(given["lengths"].max()),
        max_query_len=given["max_queries"],
        k_scale=one,
        v_scale=one,
    )
    return out


def triton_attn(problem, given):
    out = torch.zeros_like(problem.query)
    tokens, heads, dim = out.shape

    def scratch(*width):
        return out.new_empty(min(tokens, 64), heads, SEGMENTS, *width, dtype=torch.float32)

    unified_attention(
        q=given["query"],
        k=given["key_cache"],
        v=given["value_cache"],
        out=out,
        cu_seqlens_q=given["starts"],
        max_seqlen_q=given["max_queries"],
        seqused_k=given["lengths"],
        max_seqlen_k=int(given["lengths"].max()),
        softmax_scale=dim**-0.5,
        causal=True,
        window_size=(-1, -1),
        block_table=given["page_table"],
        softcap=0,
        q_descale=None,
        k_descale=None,
        v_descale=None,
        seq_threshold_3D=16,
        num_par_softmax_segments=SEGMENTS,
        softmax_segm_output=scratch(dim),
        softmax_segm_max=scratch(),
        softmax_segm_expsum=scratch(),
    )
    return out


def on_gpu(name, sequences, dim):
    shape = LLAMA_HEADS | {"dim": dim}
    return pytest.param(sequences, shape, id=f"{name}-{dim}", marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def _no_hip_kernel_without_hip(monkeypatch):
    if torch.version.hip is None:
        monkeypatch.setattr(rocm, "use_rocm_custom_paged_attention", lambda *_, **__: False)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize(
    ("stock", "layout"),
    [(rocm_attn, "packed"), (triton_attn, "token-major")],
    ids=["rocm", "triton"],
)
@pytest.mark.parametrize(
    ("sequences", "shape"),
    [
        pytest.param([(1, 130), (1, 97)], FEW_HEADS, id="decode"),
        pytest.param([(20, 70)], FEW_HEADS, id="prefill"),
        *(on_gpu("long-decode", [(1, 32000), (1, 20001), (1, 8192)], dim) for dim in (64, 128)),
        *(on_gpu("long-prefill", [(512, 8000), (300, 300)], dim) for dim in (64, 128)),
    ],
)
def test_error_is_at_most_twice_vllms(device, sequences, shape, stock, layout, dtype):
    problem = PagedProblem(
        sequences, device=device, dtype=dtype, layout=layout, new_tokens=layout == "packed", **shape
    )
    given, answer = problem.arguments(), problem.answer()
    ours, theirs = (
        out.double() - answer for out in (paged_attention(**given), stock(problem, given))
    )
    ratios = {
        "overall": float(ours.norm() / theirs.norm()),
        "largest": float(ours.abs().max() / theirs.abs().max()),
    }
    print(f"error over vLLM's: {ratios}")
    assert theirs.norm() < torch.finfo(dtype).eps * answer.norm(), "vLLM was called wrongly"
    assert all(ratio <= 2 for ratio in ratios.values())
