"""Advice on reaching the GPUs: torch's build, the driver, and which cards torch sees."""

from __future__ import annotations

import os
from collections.abc import Iterator

from rocm_boost.hardware import kfd
from rocm_boost.hardware.architectures import DISPLAY_ONLY
from rocm_boost.patches import PATCHES
from rocm_boost.report import probe
from rocm_boost.report.advice.findings import Findings
from rocm_boost.report.machine import Machine
from rocm_boost.verdicts import Advice

_INSTALL = "Install a ROCm build of torch that supports your card"


def torch_fails(findings: Findings) -> Iterator[Advice]:
    if failure := findings.machine.failure:
        slow = " If it is only slow, pass --timeout." if findings.machine.timed_out else ""
        cause = f"torch does not work here: {failure}."
        yield Advice("torch-fails", cause, f"{_INSTALL}, and check the GPU driver.{slow}")


def wrong_build(findings: Findings) -> Iterator[Advice]:
    here = findings.machine
    # Many machines with another vendor's card have a Ryzen's display GPU as well.
    cards = [node.arch or "AMD GPU" for node in here.nodes if node.arch not in DISPLAY_ONLY]
    if cards and here.build and not here.is_rocm:
        cause = f"This torch is a {here.build.platform} build, which cannot use the {cards[0]}."
        yield Advice("torch-build", cause, f"{_INSTALL}.")


def no_access(findings: Findings) -> Iterator[Advice]:
    here = findings.machine
    if here.is_remote or not (here.nodes or here.torch_sees_none):
        return
    if not here.is_rocm and all(node.arch in DISPLAY_ONLY for node in here.nodes):
        return
    driver, *cards = kfd.device_files(here.cards_in_use)
    for path in filter(os.path.exists, (driver, *cards)):
        if not os.access(path, os.R_OK | os.W_OK):
            yield Advice(
                "permission",
                f"You have no permission on {path}, so torch cannot use the GPU.",
                "Run `sudo usermod -aG render,video $USER`, and log in again.",
            )
            return
    if here.nodes and not os.path.exists(driver):
        yield Advice(
            "permission",
            f"The driver lists a GPU, but there is no {driver}, so torch cannot use it.",
            "Start the container with `--device /dev/kfd --device /dev/dri`.",
        )


def bad_override(findings: Findings) -> Iterator[Advice]:
    value = os.environ.get(kfd.OVERRIDE)
    if value is None:
        return
    claimed = kfd.overridden_arch(value)
    if claimed is None:
        what = f"{value!r}, which is no version" if value else "set but empty"
        cause = f"{kfd.OVERRIDE} is {what}, and then torch sees no GPU."
        yield Advice("override", cause, f"Unset {kfd.OVERRIDE}.")
        return
    for real in dict.fromkeys(node.arch for node in findings.machine.cards_in_use):
        if real and real != claimed:
            missed = " and ".join(sorted(_repairs(real) - _repairs(claimed)))
            yield Advice(
                "override",
                f"{kfd.OVERRIDE}={value} passes your {real} off as a {claimed}, which can reset "
                "the GPU" + (f"; its repairs ({missed}) are being missed." if missed else "."),
                f"Unset it, and use a torch that is built for {real}.",
            )


def _repairs(arch: str) -> set[str]:
    return {
        patch.name
        for patch in PATCHES
        if patch.mends_output and any(arch in each.gate for each in patch.implementations)
    }


def no_gpu(findings: Findings) -> Iterator[Advice]:
    if not findings.machine.torch_sees_none:
        return
    value = os.environ.get(kfd.OVERRIDE)
    if any(no_access(findings)) or (value is not None and not kfd.overridden_arch(value)):
        return  # The cause has been named.
    hiding = [f"{name}={os.environ[name]!r}" for name in kfd.VISIBILITY if name in os.environ]
    if hiding and not findings.machine.cards_in_use:
        cause, remedy = f"torch sees no GPU under {' and '.join(hiding)}.", "Correct or unset that."
    else:
        cause, remedy = "torch sees no GPU.", f"{_INSTALL}, and check the GPU driver."
    yield Advice("no-gpu", cause, remedy)


def unusable_gpus(findings: Findings) -> Iterator[Advice]:
    here = findings.machine
    for gpu in here.gpus:
        card = f"GPU {gpu.index}" + (f" ({gpu.real_arch})" if gpu.real_arch else "")
        if gpu.error:
            others = _only_the_good(here)
            remedy = f"Hide it with {others}." if others else f"{_INSTALL}, and check the driver."
            yield Advice("unusable-gpu", f"torch cannot use {card}: {gpu.error}.", remedy)
        elif error := here.launch_errors.get(gpu.index):
            yield Advice(
                "fused-attention",
                f"torch's fused attention does not launch on {card}: {error}. attention-fallback "
                "runs attention without it, more slowly.",
                f"{_INSTALL}, with its kernel images.",
            )
        elif here.attention.get(gpu.index) == probe.WRONG:
            yield Advice(
                "wrong-attention",
                f"torch's own attention gives wrong results on {card}.",
                "Unset TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL, or install another torch build.",
            )


def display_gpu(findings: Findings) -> Iterator[Advice]:
    here = findings.machine
    if here.torch_sees_none or not (here.is_rocm or here.is_remote):
        return
    for gpu in here.gpus:
        if gpu.real_arch in DISPLAY_ONLY and not gpu.error and (others := _only_the_good(here)):
            yield Advice(
                "display-gpu",
                f"GPU {gpu.index} ({gpu.real_arch}) is the processor's display GPU, and "
                "programs may pick it by mistake.",
                f"Hide it with {others}.",
            )


def _only_the_good(here: Machine) -> str | None:
    """The setting that leaves the cards worth computing on, if there are any."""
    good = [gpu.index for gpu in here.gpus if not gpu.error and gpu.real_arch not in DISPLAY_ONLY]
    listed = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES") or ""
    names = listed.replace(" ", "").split(",")
    # torch's numbers count within the list that is already set.
    if here.is_remote or not listed or len(names) < len(here.gpus):
        names = [str(index) for index in range(len(here.gpus))]
    return f"HIP_VISIBLE_DEVICES={','.join(names[index] for index in good)}" if good else None


CHECKS = (torch_fails, wrong_build, no_access, bad_override, no_gpu, unusable_gpus, display_gpu)
