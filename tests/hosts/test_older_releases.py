"""The same tests on older releases of the hosts."""

import pytest

from tests import rig

pytestmark = pytest.mark.slow

GATES, TILES = "tests/patches/test_prefill_tile.py", "tests/patches/test_tiles_are_right.py"
OWN = "tests/patches/test_attention_kernel_packed.py"
SEEDED = "tests/calls/launch/test_seeded.py"
OLDEST_VLLM, FIRST_WITH_W4A16, LAST_WITH_WIDE_TILES, _ = rig.RELEASES["vllm"]


def test_oldest_vllm():
    selection = "(vllm and (core or prefill_tile or kernel_packed) and not w4a16) or unified_tile"
    files = (GATES, OWN, TILES, SEEDED, "tests/patches/test_unified_tile.py")
    rig.run_pytest(*files, args=["-k", selection], hosts={"vllm": OLDEST_VLLM})


def test_first_vllm_with_w4a16():
    files = (TILES, SEEDED, "tests/patches/test_w4a16_tile.py")
    selection = "(w4a16 and core) or w4a16_tile"
    rig.run_pytest(*files, args=["-k", selection], hosts={"vllm": FIRST_WITH_W4A16})


def test_last_vllm_with_wide_tiles():
    selection = "vllm and (prefill_tile or core) and not unified and not w4a16"
    rig.run_pytest(GATES, OWN, TILES, args=["-k", selection], hosts={"vllm": LAST_WITH_WIDE_TILES})


@pytest.mark.parametrize("release", [OLDEST_VLLM, LAST_WITH_WIDE_TILES])
def test_paged_attention(release):
    selection = "not (float64 and (speculative or sinks or padded))"
    paged = "tests/patches/test_paged_attention.py"
    rig.run_pytest(paged, args=["-k", selection], hosts={"vllm": release})


def test_oldest_sglang():
    linear = ("tests/patches/test_gemm.py", "tests/calls/linear")
    files = (GATES, OWN, TILES, SEEDED, *linear, "tests/hosts/sglang/test_sdpa.py")
    hosts = {"sglang": rig.RELEASES["sglang"][0]}
    rig.run_pytest(*files, args=["-k", "sglang or gemm or linear"], hosts=hosts)


# Left out: Qwen-Image-2.1 and context parallelism, which Diffusers 0.35 lacks, and SGLang, which
# needs a newer Diffusers.
OF_SDPA = (
    "tests/calls/sdpa/test_compiled.py",
    "tests/calls/sdpa/test_replaced_sdpa.py",
    "tests/calls/sdpa/test_views.py",
    "tests/dispatch/test_dispatcher.py",
    "tests/hosts/test_every_sdpa_call_is_reached.py",
    "tests/hosts/test_models.py",
    "tests/hosts/vllm/test_vision.py",
    "tests/patches/test_attention_fallback.py",
    "tests/patches/test_attention_kernel.py",
    "tests/patches/test_attention_repairs.py",
    "tests/patches/test_chunking.py",
    "tests/patches/test_kv_layout.py",
)
LACKING = {
    "hosts/test_models.py::test_a_vae[Hunyuan": "Diffusers 0.35 has neither of these VAEs",
    "hosts/test_models.py::test_a_compiled_block_that_spells_it_nn_functional": "nor that block",
    "hosts/test_models.py::test_gemma_4": "Gemma 4 came with Transformers 5",
    "hosts/vllm/test_vision.py::test_a_model": "in vLLM 0.14 that model has no call of its own",
    "patches/test_attention_repairs.py::test_diffusers_key_mask": "Diffusers 0.35 refuses it",
}


def test_the_oldest_releases():
    oldest = {host: rig.RELEASES[host][0] for host in ("diffusers", "transformers", "vllm")}
    rig.run_pytest(*OF_SDPA, args=[f"--deselect=tests/{name}" for name in LACKING], hosts=oldest)
