"""`attention-kernel` in place of vLLM's encoder kernel and SGLang's vision kernel."""

import itertools

import pytest
import torch

from rocm_boost.bench.workloads import reference
from tests.rig import launches as hosts
from tests.rig.boost import boosted
from tests.rig.launches import ENCODER, VISION

pytestmark = pytest.mark.slow

NAME = "attention-kernel"
ALONE = {"arch": "gfx1151", "enable": NAME, "disable": "prefill-tile"}
LENGTHS = [70, 1, 33]
SHAPE = {"lengths": LENGTHS, "heads": 2, "head_dim": 72}
BOTH = pytest.mark.parametrize("workload", [ENCODER, VISION], ids=["vllm", "sglang"])


def run_ours(workload, call):
    with boosted(arch="gfx1151", enable=NAME) as boost, hosts.watching(workload) as seen:
        result = call()
        assert (boost.calls(NAME), boost.warnings, seen) == (1, [], [])
    return result


def assert_stock(workload, call):
    with boosted(**ALONE) as boost:
        assert hosts.changes(workload, call) == {}
        assert (boost.calls(NAME), boost.warnings) == (0, [])


class Packed:
    """A call of either launcher on views of one buffer, as a fused QKV projection gives."""

    def __init__(self, workload, device):
        self.host = hosts.module(workload)
        generator = torch.Generator().manual_seed(0)
        fused = torch.randn(sum(LENGTHS), 3, 2, 72, generator=generator)
        self.query, self.key, self.value = fused.to(device, torch.bfloat16).unbind(1)
        self.out = torch.full_like(self.query, torch.nan)
        self.starts, self.lengths = (
            torch.tensor(values, dtype=torch.int32, device=device)
            for values in ([0, *itertools.accumulate(LENGTHS)], LENGTHS)
        )

    def run(self, **options):
        tensors = (self.query, self.key, self.value, self.out, self.starts, self.lengths)
        self.host.context_attention_fwd(*tensors, max(LENGTHS), is_causal=False, **options)
        return self.out

    def reference(self, scale=72**-0.5):
        query = self.query.detach().double() * scale * 72**0.5
        return reference.packed_attention(
            query, self.key, self.value, LENGTHS, LENGTHS, causal=False
        )


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"causal": True},
        {"window": 5},
        {"window": 20, "causal": True},
        {"heads": 7, "kv_heads": 1},
    ],
    ids=["plain", "causal", "window-core", "causal_window", "grouped-core"],
)
def test_vllm_encoder(case, device):
    job = hosts.build(ENCODER, device, **SHAPE | case)
    hosts.assert_close(run_ours(ENCODER, job.run), job.reference())


@pytest.mark.parametrize("causal", [False, True], ids=["plain", "causal-core"])
def test_sglang_vision(causal, device):
    job = hosts.build(VISION, device, "float16", **SHAPE, causal=causal)
    hosts.assert_close(run_ours(VISION, job.run), job.reference())


@pytest.mark.parametrize(("left", "right"), [(9, None), (0, 4), (3, 20)])
def test_vllm_lopsided_window(left, right, device):
    call = Packed(ENCODER, device)
    window = {"sliding_window_q": left, "sliding_window_k": right}
    stock = call.run(**window).clone()
    call.out.fill_(torch.nan)
    hosts.assert_close(run_ours(ENCODER, lambda: call.run(**window)), stock.double())


@BOTH
def test_core_strided_views_and_a_scale_that_changes_under_one_plan(workload, device):
    call = Packed(workload, device)
    keyword = "softmax_scale" if workload == ENCODER else "sm_scale"
    with boosted(**ALONE) as boost:
        for scale in (0.05, 0.3):
            hosts.assert_close(call.run(**{keyword: scale}), call.reference(scale))
        assert (boost.calls(NAME), boost.warnings) == (2, [])


@BOTH
def test_what_the_hosts_kernel_overlooks_is_no_failure(workload, device):
    call = Packed(workload, device)
    call.query.requires_grad_()
    call.starts = torch.cat([call.starts, call.starts])
    hosts.assert_close(run_ours(workload, call.run), call.reference())


@BOTH
@pytest.mark.parametrize("kind", ["longer", "float32"])
def test_an_output_unlike_the_query_does_not_share_the_plan(workload, kind, device):
    call, odd = Packed(workload, device), Packed(workload, device)
    odd.out = odd.out.float() if kind == "float32" else torch.cat([odd.out, odd.out])
    with boosted(**ALONE) as boost:
        call.run()
        assert hosts.changes(workload, odd.run) == {}
        assert (boost.calls(NAME), boost.warnings) == (1, [])


def test_vllm_sinks_stay_stock(device):
    call = Packed(ENCODER, device)
    if not hosts.since("vllm", "0.26"):
        assert "Sinks" not in hosts.kernel(ENCODER).arg_names
        return
    with boosted(**ALONE) as boost:
        call.run()
        assert hosts.changes(ENCODER, lambda: call.run(sinks=torch.ones(2, device=device))) == {}
        assert (boost.calls(NAME), boost.warnings) == (1, [])


@BOTH
def test_an_unknown_kernel_argument_stays_stock(workload, device, monkeypatch):
    kernel = hosts.kernel(workload)
    monkeypatch.setattr(kernel, "arg_names", [*kernel.arg_names, "LOGIT_CAP"])
    assert_stock(workload, Packed(workload, device).run)


def test_vllm_scale_that_cannot_be_read_stays_stock(device, monkeypatch):
    other = (lambda tl: tl.exp) if hosts.since("vllm", "0.26") else (lambda tl: tl.exp2)
    monkeypatch.setattr(hosts.kernel(ENCODER), "fn", other)
    assert_stock(ENCODER, Packed(ENCODER, device).run)


@BOTH
@pytest.mark.parametrize("case", [{"dtype": "float32"}, {"head_dim": 512}], ids=str)
def test_outside_our_kernels_range_stays_stock(workload, case, device):
    assert_stock(workload, hosts.build(workload, device, **SHAPE | case).run)


@BOTH
def test_a_failing_kernel_gives_one_warning_then_the_stock_launch(workload, device, monkeypatch):
    attempts = []

    def broken(*args, **kwargs):
        attempts.append(args)
        raise RuntimeError("does not compile")

    monkeypatch.setattr("rocm_boost.ops.attention.packed_attention", broken)
    jobs = [hosts.build(workload, device, **SHAPE | {"lengths": [n]}) for n in (20, 20, 30)]
    with boosted(**ALONE) as boost:
        for job in jobs:
            hosts.assert_close(job.run(), job.reference())
        (warning,) = boost.warnings
        assert "does not compile" in warning
        assert (len(attempts), boost.calls(NAME)) == (1, 0)
        assert hosts.site_state(NAME, workload) == "failed"


@BOTH
def test_an_oversized_tile_gives_one_warning_and_the_stock_launch(workload, device):
    job = hosts.build(workload, device, **SHAPE | {"head_dim": 256})
    with boosted(**ALONE, set=f"{NAME}.block_n=256") as boost:
        assert hosts.changes(workload, job.run) == hosts.changes(workload, job.run) == {}
        (warning,) = boost.warnings
        assert "shared memory" in warning


def test_sglang_padding_between_images_is_neither_read_nor_written(device):
    """SGLang's vision attention pads images to one length, and counts on zeros there."""
    call = Packed(VISION, device)
    call.lengths[0] = 50
    call.key[50:70] = call.value[50:70] = torch.nan
    call.out.zero_()
    stock = call.run().clone()
    call.out.zero_()
    ours = run_ours(VISION, call.run)
    hosts.assert_close(ours, stock.double())
    assert not ours[50:70].any()
