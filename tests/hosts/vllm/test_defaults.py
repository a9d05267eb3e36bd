"""`status` calls a site `on` or `trial` only if the host's defaults lead there."""

import pytest

import rocm_boost
from rocm_boost.bench import workloads
from tests import rig
from tests.rig.boost import boosted, no_limits
from tests.rig.installation import patch, site, status_on

pytestmark = pytest.mark.slow

ASK_VLLM = """
    import json, torch, rocm_boost

    report = rocm_boost.status()
    import vllm.config
    from vllm.platforms.rocm import RocmPlatform
    from vllm.v1.attention.selector import AttentionSelectorConfig

    # As no engine is built: the user has chosen nothing.
    vllm.config.get_current_vllm_config = vllm.config.get_current_vllm_config_or_none
    model = AttentionSelectorConfig(128, torch.bfloat16, "auto", 16)
    text = RocmPlatform.get_attn_backend_cls(None, model)
    vision = RocmPlatform.get_vit_attn_backend(72, torch.bfloat16).name
    print(json.dumps([report, text, vision]))
"""


@pytest.mark.parametrize(
    ("vllm", "card"),
    [("0.14.0", "gfx1151"), ("0.30.0", "gfx1100"), ("0.35.0", "gfx1100"), ("0.35.0", "gfx1151")],
)
def test_it_agrees_with_vllms_own_choice_of_backends(vllm, card, tmp_path):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn" / "__init__.py").touch()
    variables = {"ROCM_BOOST_ARCH": card, "PYTHONPATH": tmp_path}
    report, text, vision = rig.run(ASK_VLLM, hosts={"vllm": vllm}, card=card, env=variables).json
    reached = {
        ("unified-tile", "vllm.unified"): text.endswith("TritonAttentionBackend"),
        ("prefill-tile", "vllm.text-prefill"): text.endswith("RocmAttentionBackend"),
        ("wide-heads", "vllm.vision-sdpa"): vision == "TORCH_SDPA",
    }
    for place, is_reached in reached.items():
        state = site(report, *place)["state"]
        assert (state in ("on", "trial")) == is_reached, place


@pytest.mark.parametrize(
    ("card", "name", "state", "reason"),
    [
        ("gfx1150", "unified-tile", "off", "default here is ROCM_ATTN"),
        ("gfx1100", "w4a16-tile", "trial", ""),
        ("gfx1101", "w4a16-tile", "trial", ""),
        ("gfx1250", "unified-tile", "off", "default here is ROCM_ATTN"),
    ],
)
def test_reasons(installation, card, name, state, reason):
    found = patch(status_on(card), name)
    assert (found["state"], reason in found["reason"]) == (state, True)


def test_flash_attn_and_aiter_take_the_vision_towers(installation):
    places = [("vision-attention", "vllm.vision-sdpa"), ("prefill-tile", "sglang.vision-prefill")]
    assert [site(status_on("gfx1151"), *place)["state"] for place in places] == ["on", "trial"]
    installation.install("flash_attn", {})
    installation.setenv("SGLANG_USE_AITER", "1")
    assert [site(status_on("gfx1151"), *place)["state"] for place in places] == ["off", "off"]


def test_a_path_that_the_user_chose_is_still_boosted_and_then_counts_as_on(device):
    shape = {"lengths": [80], "contexts": [8], "heads": 4, "kv_heads": 2, "head_dim": 64}
    job = workloads.build("vllm:unified", device, "bfloat16", **shape)
    with boosted(arch="gfx1150", set=no_limits("unified-tile"), disable="trial"):
        before = patch(rocm_boost.status(), "unified-tile")
        job.run()
        after = patch(rocm_boost.status(), "unified-tile")
    assert [(entry["state"], entry["calls"]) for entry in (before, after)] == [
        ("off", 0),
        ("on", 1),
    ]
