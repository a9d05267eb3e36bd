"""A speed-up that needs more memory than the stock call must not end a program that had enough."""

import pytest
import torch
import torch.nn.functional as F

from rocm_boost import installed
from rocm_boost.ops import conv_by_taps, patch_embedding
from tests.rig.boost import boosted
from tests.rig.convolution import error_of, exact, operands
from tests.rig.scripted_convolution import ScriptedConvolutions
from tests.rig.scripted_trial import ScriptedTrial

SIZES = (4, 4, 6, 256, 16)


@pytest.fixture(autouse=True)
def _ours_fit_only_on_a_sample(monkeypatch):
    def limited(convolve):
        def run(x, *rest):
            if x.shape == SIZES:
                raise torch.OutOfMemoryError("HIP out of memory")
            return convolve(x, *rest)

        return run

    for module, name in ((conv_by_taps, "conv3d_by_taps"), (patch_embedding, "embed_patches")):
        monkeypatch.setattr(module, name, limited(getattr(module, name)))
    monkeypatch.setattr(installed, "has_triton", lambda: False)


@pytest.mark.parametrize(
    ("patch", "kernel"), [("conv3d", (3, 3, 3)), ("patch-embedding", (1, 1, 1))]
)
def test_a_convolution_that_won_its_trial_gives_way_to_stock(monkeypatch, patch, kernel):
    given = operands(SIZES, 8, kernel, torch.float32)
    with ScriptedConvolutions(monkeypatch).running("gfx1201") as card, boosted():
        card.seconds["stock"] = lambda _: 1.0
        output = F.conv3d(*given)
    assert [result.choice.patch for result in ScriptedTrial.stored()] == [patch]
    assert error_of(output, exact(*given)) < 1e-5


@pytest.mark.parametrize("enable", ["", "conv3d"])
def test_but_never_to_one_that_would_crash(monkeypatch, enable):
    with (
        ScriptedConvolutions(monkeypatch).running("gfx1151") as card,
        boosted(enable=enable),
        pytest.raises(torch.OutOfMemoryError),
    ):
        F.conv3d(*operands(SIZES, 8, (2, 2, 2), torch.float32), 2)
    assert card.calls("stock") == 0
