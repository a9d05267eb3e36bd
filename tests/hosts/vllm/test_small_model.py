"""A trained model gives the same log-probabilities on our paged attention as on vLLM's."""

import json

import pytest

from tests import rig
from tests.rig import small_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("backend", ["ROCM_ATTN", "TRITON_ATTN"]),
]
STEPS = ("prompt", "cached context", "decode")
ROUNDING = 2 * 2**-6
"""Two steps of float16 at the size of this model's large logits, 16 to 32."""


@pytest.fixture(scope="module")
def found():
    if rig.has_gpu():
        pytest.skip("it builds vLLM's model on the CPU, for Triton's interpreter")
    assert small_model.is_downloaded(), f"{small_model.NAME} is missing: run `make test`"
    return rig.run(
        ["-m", "tests.hosts.vllm.small_model_program"],
        hosts={"transformers": small_model.TRANSFORMERS},
        card="gfx1151",
        env={"VLLM_ROCM_USE_SKINNY_GEMM": "0", "HF_HUB_OFFLINE": "1"},
        timeout=450,
    ).json


def test_the_patch_takes_every_layer_of_every_step(found, backend):
    config = json.loads((small_model.FOLDER / "config.json").read_text(encoding="utf-8"))
    assert found[backend]["calls"] == config["num_hidden_layers"] * len(STEPS)
    assert not found[backend]["warnings"]


@pytest.mark.parametrize("step", STEPS)
def test_log_probabilities_match_stock_within_rounding(found, backend, step):
    assert found[backend]["boosted from stock"][step] < ROUNDING


def test_the_patch_is_at_most_twice_as_far_from_transformers_in_float32(found, backend):
    stock, boosted = (max(found[backend][f"{w} from exact"].values()) for w in ("stock", "boosted"))
    assert stock < 2 * ROUNDING
    assert boosted <= 2 * stock
