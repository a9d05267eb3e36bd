"""Trials with the real clock and compiled kernels. No test depends on how long anything takes."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from rocm_boost.bench import workloads
from rocm_boost.ops import attention
from rocm_boost.tuning import conditions, store
from rocm_boost.tuning.results import STOCK
from tests.rig.boost import boosted

pytestmark = pytest.mark.gpu
ENCODER = {"lengths": [3520], "heads": 16, "head_dim": 72}
QWEN = {"heads": 32, "kv_heads": 8, "head_dim": 128}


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


def test_a_first_call_in_graph_capture_runs_no_trial_and_the_next_run_prepares_for_it():
    job = workloads.build("vllm:encoder_prefill", "cuda", "bfloat16", **ENCODER)

    def capture():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = job.run()
        output.fill_(torch.nan)
        graph.replay()
        assert_right(output, job)

    job.run()
    with boosted(arch="gfx1250"):
        capture()
        (noted,) = store.current().load().values()
    assert (noted.key.replayed, noted.choice) == (True, None)
    with boosted(arch="gfx1250") as boost:
        job.run()
        winner = store.current().get(noted.key).choice.patch
        before = boost.calls(winner)
        capture()
        assert boost.calls(winner) == before + (winner != "stock")


@pytest.mark.parametrize(
    ("workload", "shape"),
    [
        ("diffusers:attention", {"tokens": 600, "heads": 8, "head_dim": 64}),
        ("transformers:attention", {"tokens": 300, "heads": 8, "head_dim": 64, "causal": True}),
        ("vllm:encoder_prefill", {**ENCODER, "lengths": [300, 90]}),
        ("vllm:unified", {"lengths": [200, 1], "contexts": [0, 99], **QWEN}),
        ("vllm:w4a16", {"m": 16, "n": 4096, "k": 2560, "group_size": 128}),
        ("sglang:linear", {"m": 4, "n": 2048, "k": 1024}),
    ],
)
def test_a_warm_up_is_timed_by_replay_and_leaves_the_capture_sound(workload, shape):
    job, graph = workloads.build(workload, "cuda", "bfloat16", **shape), torch.cuda.CUDAGraph()
    random_state, stream = torch.cuda.get_rng_state(), torch.cuda.Stream()
    torch.cuda.synchronize()
    # Paged attention would take the unified call first, and settle other classes too.
    variables = {"set": "trial.seconds=1", "disable": "paged-attention"}
    with boosted(arch="gfx1101", **variables) as boost, conditions.warm_up_for_graph():
        with torch.cuda.stream(stream):
            job.run()
        assert torch.equal(torch.cuda.get_rng_state(), random_state)
        with torch.cuda.graph(graph, stream=stream):
            output = job.run()
        (result,) = store.current().load().values()
    assert result.key.replayed
    assert result.ms(STOCK)
    assert not result.dropped
    assert [line for line in boost.warnings if not line.startswith("spent")] == []
    output.fill_(torch.nan)
    graph.replay()
    assert_right(output, job)
    assert torch.randn(4, device="cuda").isfinite().all()


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_compilers_own_graphs_are_timed_by_replay(dynamic):
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    model = torch.compile(
        lambda x: dispatch_attention_fn(x * 0.5, x + 1, -x) * 2,
        mode="reduce-overhead",
        dynamic=dynamic,
    )
    with boosted(arch="gfx1101", set="trial.seconds=1") as boost, torch.no_grad():
        for tokens in (1500, 1500, 1500, 3000, 3000, 3000):
            x = torch.randn(1, tokens, 8, 64, device="cuda", dtype=torch.bfloat16)
            expected = torch._C._nn.scaled_dot_product_attention(
                *(t.transpose(1, 2).float() for t in (x * 0.5, x + 1, -x))
            )
            torch.testing.assert_close(
                model(x).float(), expected.transpose(1, 2) * 2, atol=5e-2, rtol=5e-2
            )
        stored = store.current().load().values()
    assert [(r.key.replayed, bool(r.ms(STOCK))) for r in stored] == [(True, True)] * 2
    assert [line for line in boost.warnings if not line.startswith("spent")] == []


def test_a_score_matrix_too_large_for_any_card_gives_an_output_even_without_the_fallback():
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    query, key, value = torch.randn(3, 1, 2**17, 4, 64, device="cuda", dtype=torch.float16)
    expected = dispatch_attention_fn(query[:, -64:], key, value)
    with boosted(arch="gfx1100", disable="attention-fallback"), sdpa_kernel(SDPBackend.MATH):
        output = dispatch_attention_fn(query, key, value)
        (result,) = store.current().load().values()
    assert [timing.outcome for timing in result.timings] == ["untimed"]
    torch.testing.assert_close(output[:, -64:], expected, atol=1e-3, rtol=1e-2)
