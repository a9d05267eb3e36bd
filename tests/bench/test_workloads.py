"""Each workload's stock run matches its reference, on every release that has its target."""

import sys
from importlib import metadata

import pytest
import torch
from packaging.version import Version

from rocm_boost.bench import workloads
from rocm_boost.bench.workloads import reference
from tests import rig

pytestmark = pytest.mark.slow

PAGED = {"lengths": [70, 1, 19], "contexts": [0, 45, 32], "heads": 7, "kv_heads": 1, "head_dim": 32}
CASES = [
    ("diffusers:attention", {"tokens": 33, "keys": 50, "heads": 2, "head_dim": 16, "batch": 2}),
    ("diffusers:attention", {"tokens": 33, "heads": 2, "head_dim": 16, "causal": True}),
    ("diffusers:processor", {"tokens": 33, "heads": 2, "head_dim": 16, "batch": 2}),
    ("diffusers:qwen_attention", {"tokens": 33, "heads": 2, "head_dim": 16}),
    ("diffusers:qwen_attention", {"tokens": 33, "prefix": 9, "heads": 2, "batch": 2}),
    ("diffusers:vae_attention", {"side": 6, "channels": 64}),
    ("sglang:linear", {"m": 5, "n": 24, "k": 40}),
    ("sglang:linear", {"m": 5, "n": 24, "k": 40, "bias": False}),
    ("sglang:vision_prefill", {"lengths": [140, 9], "heads": 2, "head_dim": 72}),
    ("sglang:vision_prefill", {"lengths": [140, 9], "heads": 1, "head_dim": 32, "causal": True}),
    ("torch:sdpa", {"tokens": 33, "heads": 2, "head_dim": 16}),
    ("transformers:attention", {"tokens": 33, "heads": 2, "head_dim": 16}),
    (
        "transformers:attention",
        {"tokens": 9, "heads": 6, "kv_heads": 2, "head_dim": 8, "causal": True},
    ),
    ("transformers:vision_attention", {"tokens": 33, "heads": 2}),
    ("vllm:encoder_prefill", {"lengths": [140, 9], "heads": 4, "kv_heads": 2, "head_dim": 72}),
    ("vllm:encoder_prefill", {"lengths": [40, 9], "heads": 1, "head_dim": 32, "causal": True}),
    ("vllm:encoder_prefill", {"lengths": [40, 9], "heads": 1, "head_dim": 32, "window": 8}),
    ("vllm:text_prefill", PAGED),
    ("vllm:text_prefill", PAGED | {"window": 24, "heads": 4, "kv_heads": 2}),
    ("vllm:unified", PAGED),
    ("vllm:unified", PAGED | {"window": 24, "heads": 4, "kv_heads": 2}),
    ("vllm:vision_sdpa", {"tokens": 33, "heads": 2, "head_dim": 72}),
    ("vllm:w4a16", {"m": 20, "n": 48, "k": 256, "group_size": 128}),
    ("vllm:w4a16", {"m": 20, "n": 48, "k": 128, "group_size": 32, "zero_points": True}),
]
SINCE = {"diffusers:qwen_attention": "0.41", "vllm:w4a16": "0.26"}
TOLERANCE = {"bfloat16": 2e-2, "float16": 3e-3}
OLDER = [(host, version) for host, versions in rig.RELEASES.items() for version in versions[:-1]]


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("name", "shape"), CASES)
def test_stock_run_matches_the_reference(name, shape, dtype, device):
    if Version(metadata.version(name.partition(":")[0])) < Version(SINCE.get(name, "0")):
        with pytest.raises(workloads.HostMissing, match="cannot be imported"):
            workloads.build(name, device, dtype, **shape)
        return
    job = workloads.build(name, device, dtype, **shape)
    actual, expected = job.run(), job.reference()
    assert (actual.dtype, expected.dtype) == (getattr(torch, dtype), torch.float64)
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() < TOLERANCE[dtype] * expected.abs().max()


@pytest.mark.parametrize(("host", "version"), OLDER)
def test_older_release(host, version):
    test = f"{__file__}::test_stock_run_matches_the_reference"
    rig.run_pytest(test, args=["-k", f"{host} and bfloat16"], hosts={host: version})


def test_inputs_repeat_and_leave_the_programs_random_state_alone(device):
    def run():
        shape = {"tokens": 9, "heads": 2, "head_dim": 8}
        return workloads.build("diffusers:processor", device, "float32", **shape).run()

    first = run()
    torch.rand(1)
    state = torch.get_rng_state()
    assert torch.equal(run(), first)
    assert torch.equal(torch.get_rng_state(), state)


def test_each_run_meets_the_hosts_current_function_without_gradients(device, monkeypatch):
    job = workloads.build("vllm:vision_sdpa", device, "float32", tokens=4, heads=1, head_dim=8)
    target = "vllm.v1.attention.ops.vit_attn_wrappers.apply_sdpa"
    monkeypatch.setattr(target, lambda *_: ("patched", torch.is_grad_enabled()))
    assert job.run() == ("patched", False)


def test_references_do_not_depend_on_the_size_of_their_pieces(monkeypatch):
    query, key, value = torch.randn(3, 21, 2, 8)

    def answers():
        attended = reference.attention(query[4:], key, value, causal=True, window=6, first=4)
        return attended, reference.linear(query, key[:, 0], value[:, 0, 0])

    whole = answers()
    monkeypatch.setattr(reference, "PIECE", 110)
    torch.testing.assert_close(answers(), whole)


def test_a_host_that_fails_to_import_is_reported_with_its_error(tmp_path, monkeypatch):
    (tmp_path / "broken_host.py").write_text("raise RuntimeError('no driver')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(workloads.HostMissing, match="no driver"):
        workloads.require("broken_host")
    with pytest.raises(workloads.HostMissing, match="absent_host is not installed"):
        workloads.require("absent_host.layers")
    with pytest.raises(workloads.HostMissing, match="has no moved"):
        workloads.require("json", "moved")


def test_missing_torch_is_a_missing_host(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(workloads.HostMissing, match="torch is not installed"):
        workloads.build("sglang:linear", "cpu", "float16", m=1, n=1, k=1)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("vllm:torch", "float16"), ("inputs:Inputs", "float16"), ("vllm:w4a16", "int8")],
)
def test_unknown_names_are_refused(name, dtype):
    with pytest.raises(ValueError, match="unknown"):
        workloads.build(name, "cpu", dtype)


def test_importing_the_package_does_not_import_torch():
    assert not rig.run(
        "import sys, rocm_boost.bench.workloads; print(int('torch' in sys.modules))"
    ).json
