"""Trials with the real clock and compiled kernels. No test depends on how long anything takes."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from rocm_boost.bench import workloads
from rocm_boost.ops import attention
from rocm_boost.tuning import conditions, store
from tests.rig.boost import boosted

pytestmark = pytest.mark.gpu
ENCODER = {"lengths": [3520], "heads": 16, "head_dim": 72}


@pytest.fixture(autouse=True)
def own_lock(monkeypatch):
    """Tests run side by side, and must not lose their trial to each other."""
    monkeypatch.setattr(conditions, "_lock_folders", list)


def assert_right(output, job):
    torch.testing.assert_close(output.double(), job.reference(), atol=2e-2, rtol=2e-2)


def test_a_kernel_that_is_fast_because_it_skips_work_is_rejected(monkeypatch):
    real = attention.packed_attention

    def first_rows_only(query, key, value, starts, lengths, max_length, **options):
        return real(query, key, value, starts, lengths, 128, **options)

    monkeypatch.setattr(attention, "packed_attention", first_rows_only)
    job = workloads.build("vllm:encoder_prefill", "cuda", "bfloat16", **ENCODER)
    with boosted(arch="gfx1100", set="trial.seconds=600") as boost:
        assert_right(job.run(), job)
        (result,) = store.current().load().values()
    assert {t.outcome for t in result.timings if t.candidate.patch == "attention-kernel"} == {
        "wrong"
    }
    assert boost.calls("attention-kernel") == 0


def test_a_first_call_in_graph_capture_runs_no_trial():
    job = workloads.build("vllm:encoder_prefill", "cuda", "bfloat16", **ENCODER)
    job.run().fill_(torch.nan)
    graph = torch.cuda.CUDAGraph()
    with boosted(arch="gfx1250"):
        with torch.cuda.graph(graph):
            output = job.run()
        assert store.current().load() == {}
    graph.replay()
    assert_right(output, job)


def test_a_score_matrix_too_large_for_any_card_gives_an_output_even_without_the_fallback():
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    query, key, value = torch.randn(3, 1, 2**17, 4, 64, device="cuda", dtype=torch.float16)
    expected = dispatch_attention_fn(query[:, -64:], key, value)
    with boosted(arch="gfx1100", disable="attention-fallback"), sdpa_kernel(SDPBackend.MATH):
        output = dispatch_attention_fn(query, key, value)
        (result,) = store.current().load().values()
    assert [timing.outcome for timing in result.timings] == ["untimed"]
    torch.testing.assert_close(output[:, -64:], expected, atol=1e-3, rtol=1e-2)
