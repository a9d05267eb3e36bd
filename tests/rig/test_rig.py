"""The rig gives children the machine that it promises. Other tests would pass vacuously if not."""

import pytest
import torch
import triton
import triton.language as tl

from tests import rig
from tests.rig import leaks


def test_a_child_starts_clean_and_without_torch(monkeypatch):
    monkeypatch.setenv("ROCM_BOOST_DISABLE", "all")
    program = """
        import json, os, sys
        ours = sorted(name for name in os.environ if name.startswith("ROCM_BOOST_"))
        print(json.dumps([ours, "torch" in sys.modules, sys.argv[1:]]))
    """
    result = rig.run(program, env={"ROCM_BOOST_LOG": "off"}, args=[7])
    assert result.json == [["ROCM_BOOST_HOME", "ROCM_BOOST_LOG"], False, ["7"]]


def test_a_failing_child_fails_the_test_with_its_stderr():
    with pytest.raises(AssertionError, match="out of luck"):
        rig.run("raise SystemExit('out of luck')")
    assert rig.run("raise SystemExit(3)", check=False).returncode == 3


@pytest.mark.parametrize(("module", "name"), [(torch.version, "hip"), (torch.cuda, "set_stream")])
def test_a_stand_in_that_is_left_behind_is_named_and_removed(module, name):
    real = getattr(module, name)
    with pytest.raises(AssertionError, match=name), leaks.none_left_behind():
        setattr(module, name, lambda: None)
    assert getattr(module, name) is real


def test_a_hosts_own_change_to_torch_is_no_stand_in(monkeypatch):
    with leaks.none_left_behind():
        monkeypatch.setattr(torch.cuda, "set_stream", triton.cdiv)
    assert torch.cuda.set_stream is triton.cdiv


def test_a_missing_release_fails():
    with pytest.raises(RuntimeError, match="not installed"):
        rig.environment(hosts={"vllm": "0.0.1"})


@pytest.mark.skipif(rig.has_gpu(), reason="a real GPU is never disguised")
@pytest.mark.parametrize("version", [rig.RELEASES["vllm"][0], rig.RELEASES["vllm"][-1]])
@pytest.mark.slow
def test_vllm_detects_the_card(version):
    program = """
        import json, vllm
        from vllm.platforms import current_platform as platform
        print(json.dumps([vllm.__version__, platform.is_rocm(), platform.get_device_capability()]))
    """
    assert rig.run(program, hosts={"vllm": version}, card="gfx1201").json == [
        version,
        True,
        [12, 0],
    ]


@pytest.mark.skipif(rig.has_gpu(), reason="a real GPU is never disguised")
def test_sglang_detects_the_card_and_torch_is_left_alone():
    from sglang.multimodal_gen.runtime.platforms import current_platform

    assert current_platform.is_rocm()
    assert "card_properties" not in repr(torch.cuda.get_device_properties)


@triton.jit
def _square_and_multiply(source, target):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x = tl.load(source + at)
    tl.store(target + at, tl.dot(x * x, x).to(tl.bfloat16))


def test_triton_does_bfloat16_arithmetic_exactly(device):
    # Small integers: the sums are exact in any order, so only the rounding to bf16 is left.
    x = torch.randint(-30, 30, (16, 16), generator=torch.manual_seed(0)).to(device, torch.bfloat16)
    out = torch.empty_like(x)
    _square_and_multiply[(1,)](x, out)
    assert torch.equal(out, ((x * x).double() @ x.double()).bfloat16())


@pytest.mark.slow
def test_aiter_is_there_only_on_request_and_has_the_real_ones_limits():
    assert "No module named 'aiter'" in rig.run("import aiter", check=False).stderr
    broken = rig.run("import aiter", aiter=True, env={"RIG_AITER_FAIL": "import"}, check=False)
    assert "RuntimeError" in broken.stderr
    program = """
        import json, torch
        from aiter.tuned_gemm import tgemm
        with torch.autocast("cpu", torch.bfloat16):
            out = tgemm.mm(torch.ones(2, 1, 3, requires_grad=True), torch.ones(1, 3), torch.ones(1))
        print(json.dumps([out.tolist(), str(out.dtype), out.requires_grad, tgemm.calls]))
    """
    call = {"m": 2, "n": 1, "k": 3, "bias": True}
    assert rig.run(program, aiter=True).json == [[[[4]], [[4]]], "torch.float32", False, [call]]
