"""`dequant-gemm` behind vLLM's own launcher."""

import pytest
import torch

from rocm_boost.ops import dequantize
from rocm_boost.tuning import race, sizes, store, timer
from tests.rig import has_gpu
from tests.rig import launches as hosts
from tests.rig.boost import boosted
from tests.rig.int4 import random_weight
from tests.rig.launches import W4A16
from tests.rig.rocm_torch import rocm_torch

NAME = "dequant-gemm"
GPU = pytest.mark.gpu
ON_THE_CPU = pytest.mark.skipif(has_gpu(), reason="a real GPU is never disguised")
SMALL = {"m": 20, "n": 24, "k": 128, "group_size": 32}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("zero_points", [True, False], ids=["awq", "gptq"])
def test_it_takes_the_place_of_the_hosts_kernel(dtype, zero_points, device):
    job = hosts.build(W4A16, device, dtype, **SMALL, zero_points=zero_points)
    with boosted(arch="gfx1151", enable=NAME) as boost, hosts.watching(W4A16) as launches:
        hosts.assert_close(job.run(), job.reference())
        assert (boost.calls(NAME), boost.warnings, launches) == (1, [], [])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "shape",
    [SMALL, pytest.param({"m": 2048, "n": 9216, "k": 4096, "group_size": 128}, marks=GPU)],
    ids=["small", "two-slabs"],
)
def test_its_error_is_at_most_twice_the_hosts(dtype, shape, device):
    job = hosts.build(W4A16, device, dtype, **shape, zero_points=True)
    expected = job.reference()
    hosts_error = (job.run() - expected).norm()
    with boosted(arch="gfx1151", enable=NAME) as boost:
        assert (job.run() - expected).norm() <= 2 * hosts_error
        assert boost.calls(NAME) == 1


def test_its_scratch_keeps_to_the_bound(device, monkeypatch):
    job, slabs = hosts.build(W4A16, device, m=3, n=8, k=65536, group_size=128), []
    real = dequantize.dequantize
    monkeypatch.setattr(dequantize, "dequantize", lambda *a: slabs.append(a[2]) or real(*a))
    with boosted(arch="gfx1151", enable=NAME, set=f"{NAME}.scratch_mib=1"):
        hosts.assert_close(job.run(), job.reference())
    assert [len(slab) for slab in slabs] == [4, 4]
    (storage,) = {(slab.data_ptr(), slab.untyped_storage().nbytes()) for slab in slabs}
    assert storage[1] <= 2**20


@pytest.mark.parametrize(("owner", "name"), [(dequantize, "new_slab"), (torch, "mm")])
def test_without_memory_the_hosts_kernel_runs_and_the_patch_stays_on(
    owner, name, monkeypatch, device
):
    def no_memory(*_, **__):
        raise torch.cuda.OutOfMemoryError("HIP out of memory")

    job = hosts.build(W4A16, device, **SMALL)
    expected = job.reference()
    with boosted(arch="gfx1151", enable=NAME) as boost, hosts.watching(W4A16) as launches:
        with monkeypatch.context() as fault:
            fault.setattr(owner, name, no_memory)
            hosts.assert_close(job.run(), expected)
        job.run()
        assert (len(launches), boost.warnings) == (1, [])


def test_batch_invariant_mode_stays_stock(monkeypatch, device):
    job = hosts.build(W4A16, device, **SMALL)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with boosted(arch="gfx1151", enable=NAME) as boost:
        job.run()
        assert boost.calls(NAME) == 0


def set_paces(monkeypatch, seconds):
    """Ours takes `seconds` on the trial's clock, and the host's kernel 0.02."""
    now, kernel = [0.0], hosts.kernel(W4A16)

    def taking(seconds, function):
        def run(*args, **kwargs):
            now[0] += seconds
            return function(*args, **kwargs)

        return run

    monkeypatch.setattr(kernel, "run", taking(0.02, kernel.run))
    monkeypatch.setattr(dequantize, "linear", taking(seconds, dequantize.linear))
    monkeypatch.setattr(timer, "clock", lambda: now[0])
    monkeypatch.setattr(race, "MIN_SECONDS", 0)
    monkeypatch.setattr(sizes, "MIN_BYTES", 1)
    monkeypatch.setattr(sizes, "MIN_FLOPS", 1)


def outcomes():
    (result,) = store.current().load().values()
    return {timing.candidate.patch: timing.outcome for timing in result.timings}


@ON_THE_CPU
@pytest.mark.parametrize(("seconds", "calls"), [(0.01, 1), (0.03, 0)])
def test_a_trial_decides(seconds, calls, monkeypatch):
    job = hosts.build(W4A16, **SMALL | {"m": 8, "k": 64}, zero_points=True)
    set_paces(monkeypatch, seconds)
    with rocm_torch("gfx1151"), boosted(disable="w4a16-tile") as boost:
        hosts.assert_close(job.run(), job.reference())
        assert outcomes() == {"stock": "timed", NAME: "timed"}
        assert (boost.calls(NAME), boost.warnings) == (calls, [])


@ON_THE_CPU
@pytest.mark.slow
def test_it_passes_its_trial_where_the_host_reads_a_carrier(monkeypatch):
    """For long AWQ prompts, gfx1151's kernel reads scales and zero points from a third tensor."""
    host, x = hosts.module(W4A16), torch.randn(200, 128).half()
    monkeypatch.setattr(host, "_on_gfx1151", lambda: True)
    monkeypatch.setattr(host, "_on_gfx12x", lambda: False)
    # In vLLM this is one RDNA instruction.
    monkeypatch.setattr(host, "_int4_pair_to_fp16x2", lambda pair: pair & 0xF000F | 0x64006400)
    (packed, scales, zeros), exact = random_weight(16, 128, 64, torch.float16, "packed")
    extras = {"zp": zeros, "scale_zp_carrier": host.pack_scale_zp_carrier(scales, zeros)}

    def call():
        return host.triton_w4a16_skinny_fmt_gemm(x, packed, scales, 64, **extras)

    assert hosts.dry_run(W4A16, call)["HAS_SCALE_ZP_CARRIER"]
    set_paces(monkeypatch, 0.01)
    with rocm_torch("gfx1151"), boosted(disable="w4a16-tile") as boost:
        hosts.assert_close(call(), x.double() @ exact.T)
        assert outcomes() == {"stock": "timed", NAME: "timed"}
        assert boost.calls(NAME) == 1
