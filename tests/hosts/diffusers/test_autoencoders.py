"""The convolution patches in every one of Diffusers' autoencoders that has a Conv3d."""

import functools
import inspect
import re

import pytest
import torch
from diffusers.models import autoencoders

from rocm_boost.state import process
from tests.hosts import round_trip
from tests.hosts.diffusers.autoencoders import AUTOENCODERS, build

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Mismatch dtype:UserWarning")]

FORMS = [
    pytest.param(name, tiled, id=f"{name}-{'tiled' if tiled else 'whole'}")
    for name, tiny in AUTOENCODERS.items()
    for tiled in (False, True)
    if (tiny.tiling if tiled else tiny.can_run_whole)
]
METHODS = ["conv2d", pytest.param("triton", marks=pytest.mark.gpu)]


def check(name, tiled, device, dtype, method, shape=None):
    tiny, make = AUTOENCODERS[name], functools.partial(build, name, tiled=tiled)
    shape = shape or tiny.video
    trip = round_trip.compare(make, shape, device, dtype, method)
    at_causal_site = process.tally("conv3d", "diffusers.causal-conv").calls
    # MiniMax's layers that have nothing to pad go to torch's site.
    causal = sum(max(layer.kernel_size) > 1 for layer in trip.layers) * tiny.is_causal_site
    assert at_causal_site >= causal
    assert bool(at_causal_site) == tiny.is_causal_site
    assert (trip.widths["encoder"] < shape[-1] // tiny.config.get("patch_size", 1)) == tiled
    assert (trip.widths["decoder"] < trip.latents.size(-1)) == tiled


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("name", "tiled"), FORMS)
def test_float32_matches_stock(name, tiled, method, device):
    check(name, tiled, device, torch.float32, method)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", AUTOENCODERS)
def test_bfloat16_matches_stock(name, method, device, monkeypatch):
    if (name, device) == ("AutoencoderKLCosmos", "cpu"):  # torch pools no bfloat16 volume there.
        pool = torch.nn.functional.avg_pool3d
        monkeypatch.setattr(
            torch.nn.functional, "avg_pool3d", lambda x, *a, **k: pool(x.float(), *a, **k).to(x)
        )
    check(name, not AUTOENCODERS[name].can_run_whole, device, torch.bfloat16, method)


@pytest.mark.parametrize("name", [n for n, tiny in AUTOENCODERS.items() if tiny.can_run_whole])
def test_pointwise_layers_match_stock_as_linear_layers(name, device):
    make = functools.partial(build, name, tiled=False)
    round_trip.compare(make, AUTOENCODERS[name].video, device, torch.float32, "linear")


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    [
        ("AutoencoderKLWan", torch.float32, (1, 3, 5, 4, 8)),
        ("AutoencoderKLQwenImage", torch.bfloat16, (1, 3, 1, 8, 12)),
    ],
)
def test_our_kernel_matches_stock_even_when_interpreted(name, dtype, shape, device):
    check(name, False, device, dtype, "triton", shape)


def has_conv3d(kind):
    """By its own source, or by the layers of any default form, which other files may supply."""
    if re.search(r"nn\.Conv3d|\bconv3d\(", inspect.getsource(inspect.getmodule(kind))):
        return True
    if any(x.default is x.empty for x in inspect.signature(kind).parameters.values()):
        return False
    with torch.device("meta"):
        return any(isinstance(layer, torch.nn.Conv3d) for layer in kind().modules())


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
def test_the_table_has_every_autoencoder_with_a_conv3d():
    kinds = inspect.getmembers(autoencoders, inspect.isclass)
    listed = {tiny.kind or name for name, tiny in AUTOENCODERS.items()}
    assert {name for name, kind in kinds if has_conv3d(kind)} == listed


def test_every_autoencoder_that_can_tile_is_tiled():
    for name, tiny in AUTOENCODERS.items():
        source = inspect.getsource(getattr(autoencoders, tiny.kind or name))
        assert bool(re.search(r"if (not )?self\.use_tiling", source)) == bool(tiny.tiling), name
