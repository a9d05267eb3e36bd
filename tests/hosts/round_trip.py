"""An autoencoder's encode and decode, stock against the convolution patches."""

import contextlib
import copy
import functools
from typing import NamedTuple

import torch

from rocm_boost.state import process
from tests.rig.boost import boosted

METHODS = {
    "conv2d": {"enable": "conv3d,patch-embedding", "set": "conv3d.method=conv2d"},
    "triton": {"enable": "conv3d,patch-embedding", "set": "conv3d.method=triton"},
    "linear": {"enable": "patch-embedding"},  # Beside it, `conv3d` would take its layers too.
}
FLOAT32_ROUNDING = 2e-4
"""The least error that is allowed for. Three bfloat16 products keep 15 bits or more."""


class Trip(NamedTuple):
    latents: torch.Tensor
    video: torch.Tensor
    layouts: list
    """Of each Conv3d's result in turn, and then of the two above."""
    widths: dict
    """The most columns that the encoder and the decoder were given at once."""
    layers: list
    """The Conv3d of each call."""


def randomise(model):
    """With weights that bfloat16 holds. A layer that starts at zero would hide those before it."""
    for weight in model.eval().requires_grad_(False).parameters():
        if weight.ndim > 1 and weight[0].numel() > 1:
            weight.normal_(std=weight[0].numel() ** -0.5)
        else:
            weight.add_(torch.randn_like(weight), alpha=0.2)
        weight.copy_(weight.bfloat16())
    return model


def compare(make, shape, device, dtype, method):
    """The patched trip. The patches must make every call, with at most twice stock's error."""
    torch.manual_seed(0)
    model = randomise(make()).to(device)
    video = (torch.rand(shape) * 2 - 1).bfloat16().to(device, dtype)
    with _without_tf32():
        exact = _trip(copy.deepcopy(model), video.float())
    torch.nn.Module.to(model, dtype)
    # Our kernel needs TF32 allowed for its usual path. Elsewhere that only blurs the comparison.
    with contextlib.nullcontext() if method == "triton" else _without_tf32():
        is_exact = dtype == torch.float32 and method != "triton"
        stock = exact if is_exact else _trip(copy.deepcopy(model), video)
        with boosted(**METHODS[method]) as boost:
            ours = _trip(model, video)

    assert not boost.warnings, boost.warnings
    patchwise = sum(layer.kernel_size == layer.stride for layer in ours.layers)
    assert process.calls("patch-embedding") == patchwise, process.tallies
    # A layer that works through its frames in chunks makes several calls.
    assert method == "linear" or process.calls("conv3d") >= len(ours.layers) > 0, process.tallies
    for found, wanted in zip(ours.layouts, stock.layouts, strict=True):
        assert found == wanted, f"{found}, where stock gives {wanted}"
    for part in ("latents", "video"):
        own, usual = (_error(getattr(x, part), getattr(exact, part)) for x in (ours, stock))
        assert usual < 0.1, f"the {part} are too sensitive to rounding to show a fault"
        assert own < max(2 * usual, FLOAT32_ROUNDING), f"{part}: {own}, and stock's {usual}"
    return ours


def _trip(model, video):
    layers, results, widths = [], [], {"encoder": 0, "decoder": 0}

    def note_call(layer, _args, result):
        layers.append(layer)
        results.append(_tensor_in(result))

    def note_width(part, _module, args):
        widths[part] = max(widths[part], args[0].size(-1))

    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv3d):
            layer.register_forward_hook(note_call)
    for part in widths:
        getattr(model, part).register_forward_pre_hook(functools.partial(note_width, part))

    latents = _tensor_in(model.encode(video))
    frames = [len(video)] if "TemporalDecoder" in type(model).__name__ else []
    decoded = _tensor_in(model.decode(latents, *frames))
    layouts = [(x.dtype, x.shape, x.stride()) for x in (*results, latents, decoded)]
    return Trip(latents, decoded, layouts, widths, layers)


def _tensor_in(result):
    if isinstance(result, torch.Tensor):
        return result
    return result.mode() if hasattr(result, "mode") else _tensor_in(result[0])


def _error(actual, exact):
    return float((actual - exact).norm() / exact.norm())


@contextlib.contextmanager
def _without_tf32():
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before
