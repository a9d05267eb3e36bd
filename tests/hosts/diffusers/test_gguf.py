"""`gguf` in a model that Diffusers has loaded, and both of its patches on its oldest release."""

import pytest

from tests import rig
from tests.rig.releases import PEFT

pytestmark = pytest.mark.slow

LAYERS = 5


def test_lora_and_offloading_give_the_stock_bits():
    program = ["-m", "tests.hosts.diffusers.gguf_program"]
    seen = rig.run(program, hosts={"peft": PEFT}, cwd=rig.ROOT).json
    assert seen == {
        "lora": [LAYERS, True, None, []],
        "lora_training": [2 * LAYERS, True, None, []],  # Checkpointing runs each layer again.
        "lora_that_widens_a_layer": [1, True, None, []],
        "model_offload": [2 * LAYERS, True, None, []],
        "group_offload": [2 * LAYERS, True, None, []],
        # accelerate makes each parameter anew without its type, so this fails without us too.
        "sequential_offload": [0, True, "KeyError(None)", []],
    }


def test_the_oldest_release():
    files = ("tests/patches/test_gguf.py", "tests/patches/test_rope.py")
    selection = "not (torch.float or any_order or a_trial or own_package)"
    rig.run_pytest(
        *files, args=["-k", selection], hosts={"diffusers": rig.RELEASES["diffusers"][0]}
    )
