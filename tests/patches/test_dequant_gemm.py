"""`dequant-gemm` behind vLLM's own launcher."""

import pytest
import torch

from rocm_boost.ops import dequantize
from rocm_boost.tuning import race, sizes, store, timer
from tests.rig import launches as hosts
from tests.rig.boost import boosted
from tests.rig.launches import W4A16
from tests.rig.rocm_torch import rocm_torch

NAME = "dequant-gemm"
SMALL = {"m": 20, "n": 24, "k": 128, "group_size": 32}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("zero_points", [True, False], ids=["awq", "gptq"])
def test_it_takes_the_place_of_the_hosts_kernel(dtype, zero_points, device):
    job = hosts.build(W4A16, device, dtype, **SMALL, zero_points=zero_points)
    with boosted(arch="gfx1151", enable=NAME) as boost, hosts.watching(W4A16) as launches:
        hosts.assert_close(job.run(), job.reference())
        assert (boost.calls(NAME), boost.warnings, launches) == (1, [], [])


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
def test_without_memory_the_hosts_kernel_runs_and_the_patch_stays_on(owner, name, monkeypatch):
    def no_memory(*_, **__):
        raise torch.cuda.OutOfMemoryError("HIP out of memory")

    job = hosts.build(W4A16, **SMALL)
    expected = job.reference()
    with boosted(arch="gfx1151", enable=NAME) as boost, hosts.watching(W4A16) as launches:
        with monkeypatch.context() as fault:
            fault.setattr(owner, name, no_memory)
            hosts.assert_close(job.run(), expected)
        job.run()
        assert (len(launches), boost.warnings) == (1, [])


def test_batch_invariant_mode_stays_stock(monkeypatch):
    job = hosts.build(W4A16, **SMALL)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with boosted(arch="gfx1151", enable=NAME) as boost:
        job.run()
        assert boost.calls(NAME) == 0


@pytest.mark.parametrize(("seconds", "calls"), [(0.01, 1), (0.03, 0)])
def test_a_trial_decides(seconds, calls, monkeypatch):
    job, now = hosts.build(W4A16, **SMALL | {"m": 8, "k": 64}, zero_points=True), [0.0]

    def taking(seconds, function):
        def run(*args, **kwargs):
            now[0] += seconds
            return function(*args, **kwargs)

        return run

    kernel = hosts.kernel(W4A16)
    monkeypatch.setattr(kernel, "run", taking(0.02, kernel.run))
    monkeypatch.setattr(dequantize, "linear", taking(seconds, dequantize.linear))
    monkeypatch.setattr(timer, "clock", lambda: now[0])
    monkeypatch.setattr(race, "MIN_SECONDS", 0)
    monkeypatch.setattr(sizes, "MIN_BYTES", 1)
    with rocm_torch("gfx1151"), boosted(disable="w4a16-tile") as boost:
        hosts.assert_close(job.run(), job.reference())
        (result,) = store.current().load().values()
        assert {timing.candidate.patch for timing in result.timings if timing.ms} == {"stock", NAME}
        assert (boost.calls(NAME), boost.warnings) == (calls, [])
