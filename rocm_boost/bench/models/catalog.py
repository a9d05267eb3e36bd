"""The models, and their size on each card. This imports neither torch nor a host."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rocm_boost import installed

GIB = 2**30
_FEW_COMPUTE_UNITS = 16
"""A GPU with fewer is a laptop's. It shares plenty of memory, but is too slow to fill it."""
MISSING = {
    "diffusers": "Diffusers is not installed",
    "gguf": "needs the gguf package",
    "vllm": "vLLM is not installed",
}
"""Why a model is skipped, by the package that it lacks."""


class Size(NamedTuple):
    name: str
    free_gib: float
    """Both sides' weights fit in this, beside stock's math attention or its im2col buffer."""
    flux_blocks: tuple[int, int]
    flux_pixels: int
    wan_pixels: tuple[int, int]
    llama_layers: int
    long_context: int


SIZES = (
    Size("large", 14, (2, 4), 1024, (480, 832), 16, 32000),
    Size("medium", 10, (1, 2), 1024, (352, 608), 8, 32000),
    Size("small", 0, (1, 2), 768, (256, 448), 4, 16000),
)
SHORT_CONTEXT = 512
WAN_FRAMES = 9


@dataclass(frozen=True)
class Model:
    name: str
    title: str
    builder: str
    """`module:function`, which a worker calls with the device and `shape`."""
    shape: Mapping[str, Any]
    jobs: tuple[tuple[str, ...], ...]
    """For each job that the builder returns, the title of each time that it gives."""
    packages: tuple[str, ...]
    tolerance: float
    """The relative difference between the outputs that rounding can explain."""
    share: int
    """Its claim on the command's time, against the other models'."""

    @property
    def obstacle(self) -> str | None:
        return next((MISSING[p] for p in self.packages if not installed.version(p)), None)


def size_for(free_bytes: int, compute_units: int) -> Size:
    if 0 < compute_units < _FEW_COMPUTE_UNITS:
        return SIZES[-1]
    return next(size for size in SIZES if free_bytes >= size.free_gib * GIB)


def models(size: Size) -> list[Model]:
    """The quickest first, since time that one leaves goes to those after it."""
    return [_flux(size, "bf16"), _flux(size, "Q4_K"), _wan(size), _llama(size)]


def _flux(size: Size, weights: str) -> Model:
    is_quantised = weights != "bf16"
    return Model(
        "flux-q4" if is_quantised else "flux",
        f"FLUX {weights}",
        f"{__package__}.flux:step",
        {"blocks": size.flux_blocks, "pixels": size.flux_pixels, "weights": weights},
        ((f"FLUX {weights} step, {size.flux_pixels}x{size.flux_pixels}",),),
        ("diffusers", "gguf") if is_quantised else ("diffusers",),
        tolerance=0.05,
        share=3,
    )


def _wan(size: Size) -> Model:
    height, width = size.wan_pixels
    return Model(
        "wan",
        "Wan",
        f"{__package__}.wan:decode",
        {"frames": WAN_FRAMES, "height": height, "width": width},
        ((f"Wan decode, {WAN_FRAMES}x{height}x{width}",),),
        ("diffusers",),
        tolerance=0.1,
        share=4,
    )


def _llama(size: Size) -> Model:
    contexts = (SHORT_CONTEXT, size.long_context)
    return Model(
        "vllm",
        "vLLM",
        f"{__package__}.vllm:requests",
        {"layers": size.llama_layers, "contexts": contexts},
        tuple((f"vLLM {n:,}: first token", f"vLLM {n:,}: each next") for n in contexts),
        ("vllm",),
        tolerance=0.05,
        share=8,
    )


NAMES = tuple(model.name for model in models(SIZES[0]))
