"""The same tests on the oldest supported Diffusers, Transformers and vLLM."""

from pathlib import Path

from tests import rig

HERE = Path(__file__).parent.relative_to(rig.ROOT)
OLDEST = {host: rig.RELEASES[host][0] for host in ("diffusers", "transformers", "vllm")}
LACKING_FILES = {
    "test_qwen_image.py": "Qwen-Image-2.1 came with Diffusers 0.41",
    "test_context_parallel.py": "Diffusers 0.35 has no context parallelism",
    "test_sglang.py": "SGLang needs newer ones, and its own oldest release has a run of its own",
}
LACKING_TESTS = {
    "test_models.py::test_a_vae[Hunyuan": "Diffusers 0.35 has neither of these VAEs",
    "test_models.py::test_a_compiled_block_that_spells_it_nn_functional": "nor that block",
    "test_repairs.py::test_diffusers_key_mask": "Diffusers 0.35 refuses such a mask itself",
    "test_vllm_vision.py::test_a_model": "in vLLM 0.14 that model has no call of its own",
    "test_models.py::test_gemma_4": "Gemma 4 came with Transformers 5",
}


def test_the_oldest_releases():
    skipped_files = (*LACKING_FILES, Path(__file__).name, "test_gpu.py")
    rig.run_pytest(
        HERE,
        args=[
            *(f"--ignore={HERE / name}" for name in skipped_files),
            *(f"--deselect={HERE.as_posix()}/{name}" for name in LACKING_TESTS),
        ],
        hosts=OLDEST,
    )
