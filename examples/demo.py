"""Runs `decode.py` on a faulty attention kernel, without and with rocm-boost, and shows both."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from PIL import Image, ImageChops, ImageStat
from rich.console import Console

from examples import pictures, scene
from examples.steps import Steps

SCRIPT = Path(__file__).with_name("decode.py")
FAULT = Path(__file__).with_name("faulty_kernel.py")
STOCK = {"ROCM_BOOST_DISABLE": "all"}
BOOSTED = {"ROCM_BOOST_DISABLE": "", "ROCM_BOOST_ARCH": "gfx1151", "ROCM_BOOST_LOG": "info"}
BROKEN_ABOVE, RIGHT_BELOW = 0.05, 0.001

HEADING = "A SIMULATED FAULT, ON A CPU: garbage from attention above head dim 256"
NOTE = """\
It imitates a fault of some torch builds for Radeons (pytorch/pytorch#189849).
Both pictures come from one unchanged Diffusers script, examples/decode.py.
Its VAE is a toy: random weights, with the last layer fitted to this scene."""
NEXT_STEP = "Next, where your ROCm torch is installed:  pip install . && rocm-boost status"


class Run(NamedTuple):
    picture: Image.Image
    log: str


def isolate(folder: Path) -> None:
    """Keep out the user's settings, results, record of runs and GPU. Call before torch loads."""
    for name in [name for name in os.environ if name.startswith("ROCM_BOOST_")]:
        del os.environ[name]
    os.environ.update(STOCK, ROCM_BOOST_HOME=str(folder / "home"))
    os.environ.update(CUDA_VISIBLE_DEVICES="-1", HIP_VISIBLE_DEVICES="-1")


def arguments(folder: Path, picture: str) -> list[str]:
    return [str(path) for path in (SCRIPT, folder / "vae", folder / "latents.pt", folder / picture)]


def read(path: Path) -> Image.Image:
    with Image.open(path) as picture:
        return picture.convert("RGB")


def make_reference(folder: Path) -> Image.Image:
    """Save the model, and run the script in this process, whose kernel is healthy."""
    import torch

    from examples import toy_vae

    vae, latents = toy_vae.fitted_to(scene.draw())
    vae.save_pretrained(folder / "vae")
    torch.save(latents, folder / "latents.pt")
    with mock.patch.object(sys, "argv", arguments(folder, "reference.png")):
        runpy.run_path(str(SCRIPT), run_name="__main__")
    return read(folder / "reference.png")


def run_with_fault(steps: Steps, title: str, variables: dict[str, str], folder: Path) -> Run:
    command = [sys.executable, str(FAULT), *arguments(folder, "result.png")]
    log = steps.run(title, command, os.environ | variables)
    return Run(read(folder / "result.png"), log)


def error(picture: Image.Image, reference: Image.Image) -> float:
    """The mean difference of the pixels, as a share of their range."""
    return sum(ImageStat.Stat(ImageChops.difference(picture, reference)).mean) / (3 * 255)


def repairs_in(log: str) -> list[str]:
    return [line for line in log.splitlines() if "wide-heads" in line and "took effect" in line]


def failure(reference: Image.Image, stock: Run, boosted: Run) -> str | None:
    if error(stock.picture, reference) <= BROKEN_ABOVE:
        return "the simulated fault did not break the picture, so there was nothing to repair"
    if not repairs_in(boosted.log):
        return "the repair, wide-heads, did not run"
    if error(boosted.picture, reference) >= RIGHT_BELOW:
        return "the repair ran, but its picture is wrong"
    return None


def conclude(reference: Image.Image, stock: Run, boosted: Run, png: Path) -> int:
    panels = [
        pictures.Panel(
            title, picture, f"Error vs a healthy kernel: {error(picture, reference):.2%}"
        )
        for title, picture in (
            ("Without rocm-boost", stock.picture),
            ("With rocm-boost, as on a gfx1151", boosted.picture),
        )
    ]
    console = Console(highlight=False, markup=False)
    console.print(f"\n{HEADING}", style="bold")
    pictures.show(console, panels)
    print(f"\n{NOTE}")
    try:
        pictures.save(png, HEADING, panels, NOTE)
        print(f"Saved as {png}")
    except OSError as problem:
        print(f"Could not save {png}: {problem.strerror}")
    if reason := failure(reference, stock, boosted):
        print(f"\nThe demo FAILED: {reason}.\n{boosted.log}")
        return 1
    print(f"\n{NEXT_STEP}")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("png", nargs="?", type=Path, default="demo.png", help="where to save both")
    png = parser.parse_args().png
    print("Running the demo, on the CPU")
    with tempfile.TemporaryDirectory() as name, Steps(3) as steps:
        folder = Path(name)
        isolate(folder)
        with steps.step("Making a toy VAE, and a reference picture on a healthy kernel"):
            reference = make_reference(folder)
        stock = run_with_fault(steps, "Decoding on the faulty kernel", STOCK, folder)
        boosted = run_with_fault(steps, "The same, with rocm-boost", BOOSTED, folder)
    for line in repairs_in(boosted.log):
        print(f"      {line}")
    return conclude(reference, stock, boosted, png)


if __name__ == "__main__":
    sys.exit(main())
